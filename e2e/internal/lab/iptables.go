package lab

import (
	"fmt"
	"path/filepath"
	"strings"
)

// OldIPTables returns a directory, with its final slash, in which iptables,
// ip6tables and their -save and -restore are version 1.8.7 over nftables.
func (l *Lab) OldIPTables() string {
	l.T.Helper()
	root := filepath.Join(Root(), ".tools", "iptables-1.8.7")
	extensions, _ := filepath.Glob(root + "/usr/lib/*/xtables")
	if len(extensions) == 0 {
		LeaveOut(l.T, "needs Debian 11's iptables, from scripts/tools.sh old-iptables")
	}
	dir := filepath.Join(l.Dir, "old-iptables") + "/"
	for _, name := range strings.Fields("iptables iptables-save iptables-restore ip6tables ip6tables-save ip6tables-restore") {
		script := fmt.Sprintf("#!/bin/sh\nLD_LIBRARY_PATH='%s' XTABLES_LIBDIR='%s' exec '%s/usr/sbin/%s' \"$@\"\n",
			filepath.Dir(extensions[0]), extensions[0], root, strings.Replace(name, "tables", "tables-nft", 1))
		l.Must(writeFile(dir+name, []byte(script), 0o755))
	}
	return dir
}
