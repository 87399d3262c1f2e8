package hostport

import (
	"fmt"
	"strconv"
	"strings"

	"k3snet.io/k3snet/internal/kernel/files"
	"k3snet.io/k3snet/internal/layout"
	"k3snet.io/k3snet/internal/pods/bridge"
)

const (
	claimDir    = layout.RunDir + "/hostports"
	appliedFile = layout.RunDir + "/hostports.json"
	lockFile    = layout.RunDir + "/hostports.lock"
	version     = 1
)

// A claim is the file with one pod's host ports. Its name gives the lowest and
// highest of them, so that an ADD reads only the claims that could clash.
type claim struct {
	owner     string
	low, high uint16
}

type claimFile struct {
	Version int     `json:"version"`
	Entries []Entry `json:"entries"`
}

func claimOf(entries []Entry) claim {
	c := claim{owner: entries[0].Owner, low: 65535}
	for _, e := range entries {
		c.low, c.high = min(c.low, e.Host.Port()), max(c.high, e.Host.Port())
	}
	return c
}

func (c claim) path() string {
	return fmt.Sprintf("%s/%s.%d.%d.json", claimDir, c.owner, c.low, c.high)
}

func listClaims() ([]claim, error) {
	names, err := files.Names(claimDir)
	claims := make([]claim, 0, len(names))
	for _, name := range names {
		owner, rest, _ := strings.Cut(name, ".")
		lowText, rest, _ := strings.Cut(rest, ".")
		low, lowErr := strconv.ParseUint(lowText, 10, 16)
		high, highErr := strconv.ParseUint(strings.TrimSuffix(rest, ".json"), 10, 16)
		if bridge.IsPodName(owner) && lowErr == nil && highErr == nil {
			claims = append(claims, claim{owner, uint16(low), uint16(high)})
		}
	}
	return claims, err
}

// read returns nil if the claim is damaged.
func (c claim) read() []Entry {
	var file claimFile
	if !files.ReadJSON(c.path(), &file) || file.Version != version {
		return nil
	}
	for i := range file.Entries {
		file.Entries[i].Owner = c.owner
		if !file.Entries[i].valid() {
			return nil
		}
	}
	return file.Entries
}

func writeClaim(entries []Entry) error {
	return files.WriteJSON(claimOf(entries).path(), claimFile{version, entries})
}

// Recorded returns every pod's recorded host ports, by the name of its veth.
func Recorded() (map[string][]Entry, error) {
	claims, err := listClaims()
	recorded := map[string][]Entry{}
	for _, c := range claims {
		recorded[c.owner] = c.read()
	}
	return recorded, err
}
