package pods

import (
	"net/netip"
	"strings"

	"k3snet.io/k3snet/internal/inet"
	"k3snet.io/k3snet/internal/kernel/files"
	"k3snet.io/k3snet/internal/layout"
	"k3snet.io/k3snet/internal/pods/ipam"
	"k3snet.io/k3snet/internal/pods/masquerade"
	"k3snet.io/k3snet/internal/pods/shaping"
)

const recordDir = layout.RunDir + "/pods"

// A record is what ADD did for one pod. It saves DEL a search and tells a repair
// about MTU and shaping, and network policy whose the port is; everything else works without it.
type record struct {
	Version     int            `json:"version"`
	Network     string         `json:"network"`
	ContainerID string         `json:"containerID"`
	IfName      string         `json:"ifName"`
	Namespace   string         `json:"namespace,omitempty"`
	Name        string         `json:"name,omitempty"`
	UID         string         `json:"uid,omitempty"`
	MAC         inet.MAC       `json:"mac,omitzero"`
	NetNS       string         `json:"netns"`
	Leases      ipam.Dir       `json:"leases"`
	Addresses   []netip.Addr   `json:"addresses"`
	MTU         int            `json:"mtu"`
	HostPorts   bool           `json:"hostPorts,omitempty"`
	Limits      shaping.Limits `json:"bandwidth,omitzero"`
	// Only a stand-in's pod has these. It lacks Leases unless its IPAM is host-local.
	StandIn    bool             `json:"standIn,omitempty"`
	Masquerade masquerade.Place `json:"masquerade,omitempty"`
	Delegate   *ipam.Delegate   `json:"delegate,omitempty"`
}

func (r record) attachment() Attachment { return Attachment{r.ContainerID, r.IfName} }

func recordPath(veth string) string { return recordDir + "/" + veth + ".json" }

func (r record) write() error {
	r.Version = formatVersion
	return files.WriteJSON(recordPath(r.attachment().veth()), r)
}

// readRecord reports false for a record that is missing or damaged.
func readRecord(veth string) (r record, ok bool) {
	ok = files.ReadJSON(recordPath(veth), &r)
	complete := r.StandIn || r.Leases != "" && len(r.Addresses) > 0
	if !ok || r.Version != formatVersion || r.attachment().veth() != veth || !complete {
		return record{}, false
	}
	return r, true
}

// recordedVeths lists the veths that have a record, sound or not.
func recordedVeths() ([]string, error) {
	names, err := files.Names(recordDir)
	for i, name := range names {
		names[i] = strings.TrimSuffix(name, ".json")
	}
	return names, err
}
