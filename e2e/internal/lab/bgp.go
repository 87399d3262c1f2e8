package lab

import (
	"fmt"
	"os"
	"path/filepath"

	"golang.org/x/sys/unix"
)

// routerCmd runs a script that finds Debian's FRR and BIRD on its path, and has /run, /var/tmp and the list of groups to itself.
// The configuration is in /run/conf.
func (h *Host) routerCmd(conf, script string) Cmd {
	h.Lab.T.Helper()
	root := filepath.Join(Root(), ".tools", "routers")
	libraries, _ := filepath.Glob(root + "/usr/lib/*/frr")
	if len(libraries) == 0 {
		LeaveOut(h.Lab.T, "needs FRR and BIRD, from scripts/tools.sh reach")
	}
	return Cmd{
		Args: []string{"sh", "-ec", `mount --make-rprivate /; mount -t tmpfs none /run; mount -t tmpfs none /var/tmp; mkdir /run/frr; cat >/run/conf
			printf 'root:x:0:\nfrrvty:x:1:root\n' >/run/group; mount --bind /run/group /etc/group
			` + script},
		Env: []string{
			fmt.Sprintf("PATH=%[1]s/usr/sbin:%[1]s/usr/lib/frr:%s", root, os.Getenv("PATH")),
			fmt.Sprintf("LD_LIBRARY_PATH=%s:%s", libraries[0], filepath.Dir(libraries[0])),
		},
		// All of a router's processes end with the first.
		Stdin: conf, Cloneflags: unix.CLONE_NEWNS | unix.CLONE_NEWPID,
	}
}

// StartFRR runs zebra and bgpd, with that configuration for the second.
func (h *Host) StartFRR(conf string) *Process {
	h.Lab.T.Helper()
	return h.Start(h.routerCmd(conf, `frr='-u root -g root -P 0 --log stdout'
		zebra $frr -f /dev/null &
		until [ -S /run/frr/zserv.api ]; do sleep 0.05; done
		exec bgpd $frr -f /run/conf`))
}

// StartBIRD runs BIRD 2.
func (h *Host) StartBIRD(conf string) *Process {
	h.Lab.T.Helper()
	return h.Start(h.routerCmd(conf, "exec bird -d -c /run/conf -s /run/bird.ctl"))
}
