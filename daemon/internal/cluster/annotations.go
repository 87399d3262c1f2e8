package cluster

import (
	"encoding/json"
	"errors"
	"fmt"
	"net"
	"net/netip"
	"slices"
	"strings"

	"k3snet.io/k3snet/daemon/internal/plan"
	"k3snet.io/k3snet/internal/flannel"
	"k3snet.io/k3snet/internal/inet"
)

const (
	// ourPrefix starts k3snet's own labels and annotations.
	ourPrefix = "k3snet.io/"
	// NodeAnnotation holds what flannel's annotations cannot say.
	NodeAnnotation = ourPrefix + "node"
)

// TakeoverKey is the label that moves a node from or to flannel, and the
// annotation that answers it.
const TakeoverKey = "k3snet.io/takeover"

// Limits on what a Node may publish.
const (
	maxAnnotation = 4096
)

// flannelPaths maps flannel's backend types; alloc publishes an empty one.
var flannelPaths = map[string][]plan.Path{
	"vxlan": {plan.VXLAN}, "host-gw": {plan.Direct}, "wireguard": {plan.WireGuard}, "": {plan.External},
}

// leastMTU is published for any smaller one, which older daemons would refuse.
const leastMTU = 576

// AnnotationKeys lists every annotation that the daemon writes.
func AnnotationKeys(prefix string) []string {
	return []string{
		prefix + flannel.ManagerKey, prefix + flannel.BackendKey,
		prefix + flannel.PublicIPKeys[inet.IPv4], prefix + flannel.PublicIPKeys[inet.IPv6],
		prefix + flannel.BackendDataKeys[inet.IPv4], prefix + flannel.BackendDataKeys[inet.IPv6],
		NodeAnnotation,
	}
}

// nodeAnnotation is the stored form of NodeAnnotation. Later versions may add
// fields and paths, which readers pass over.
type nodeAnnotation struct {
	Version int `json:"version"`
	// BackendType repeats flannel's annotation. If they differ, flannel has
	// taken the node back and this annotation is stale.
	BackendType string         `json:"backendType"`
	Paths       []plan.Path    `json:"paths"`
	Addresses   []netip.Addr   `json:"addresses,omitempty"`
	Inherited   bool           `json:"inherited,omitempty"`
	OnLink      []netip.Prefix `json:"onLink,omitempty"`
	MTU         int            `json:"mtu,omitempty"`
	PodCIDRs    []netip.Prefix `json:"podCIDRs,omitempty"`
	VNI         int            `json:"vni,omitempty"`
	VXLANPort   int            `json:"vxlanPort,omitempty"`
	// MACs are by underlay family, where backend-data is WireGuard's.
	MACs []string `json:"macs,omitempty"`
	// WireGuardPort serves both families; backend-v6-data may name another.
	WireGuardPort uint16 `json:"wireguardPort,omitempty"`
}

// offerAnnotations renders o. Those of AnnotationKeys that it lacks must not exist.
func offerAnnotations(o *plan.Offer, prefix string) map[string]string {
	out := map[string]string{prefix + flannel.ManagerKey: "true", prefix + flannel.BackendKey: o.BackendType}
	ours := nodeAnnotation{
		Version: 1, BackendType: o.BackendType, Paths: o.Paths, Addresses: o.Local.List(), Inherited: o.Inherited,
		OnLink: o.OnLink, MTU: max(o.MTU, leastMTU), PodCIDRs: o.PodCIDRs, VNI: o.VNI, VXLANPort: o.VXLANPort,
		WireGuardPort: uint16(o.WireGuardPorts[inet.IPv4]),
	}
	for _, f := range inet.Families {
		if o.BackendType != "vxlan" && o.Accepts(plan.VXLAN) {
			ours.MACs = append(ours.MACs, o.MACs[f].String())
		}
		if !o.Public[f].IsValid() {
			continue
		}
		// flannel cuts its MAC out of this text, so the shape is exact.
		data := "null"
		switch o.BackendType {
		case "vxlan":
			data = fmt.Sprintf(`{"VNI":%d,"VtepMAC":"%s"}`, o.VNI, o.MACs[f])
		case "wireguard":
			data = fmt.Sprintf(`{"PublicKey":"%s","Port":%d}`, o.WireGuardKey, o.WireGuardPorts[f])
		}
		out[prefix+flannel.PublicIPKeys[f]] = o.Public[f].String()
		out[prefix+flannel.BackendDataKeys[f]] = data
	}
	text, _ := json.Marshal(ours) // plain data cannot fail
	out[NodeAnnotation] = string(text)
	return out
}

// parseOffer returns nil if the Node has published nothing.
func parseOffer(annotations map[string]string, prefix string) (*plan.Offer, error) {
	// Unlike prefix+key, this leaves no garbage. See decoder.keys.
	flannels := func(key string) string {
		var name [128]byte
		return annotations[string(append(append(name[:0], prefix...), key...))]
	}
	if flannels(flannel.ManagerKey) != "true" {
		return nil, nil
	}
	for key, value := range annotations {
		if len(value) > maxAnnotation && slices.Contains(AnnotationKeys(prefix), key) {
			return nil, fmt.Errorf("annotation %s is over %d bytes", key, maxAnnotation)
		}
	}
	o := &plan.Offer{BackendType: flannels(flannel.BackendKey), Flannel: true}
	o.Paths = flannelPaths[o.BackendType]
	for _, f := range inet.Families {
		var err error
		o.Public[f], err = parseAddress(flannels(flannel.PublicIPKeys[f]), f)
		if err != nil {
			return nil, fmt.Errorf("annotation %s: %w", prefix+flannel.PublicIPKeys[f], err)
		}
		if !o.Public[f].IsValid() {
			continue
		}
		if err := readBackendData(o, flannels(flannel.BackendDataKeys[f]), f); err != nil {
			return nil, fmt.Errorf("annotation %s: %w", prefix+flannel.BackendDataKeys[f], err)
		}
	}
	o.Local = o.Public
	if text, ok := annotations[NodeAnnotation]; ok {
		if err := readOurs(o, text); err != nil {
			return nil, fmt.Errorf("annotation %s: %w", NodeAnnotation, err)
		}
	}
	switch {
	case len(o.Paths) == 0:
		return nil, fmt.Errorf("annotation %s: k3snet has no backend %.40q", prefix+flannel.BackendKey, o.BackendType)
	case o.Public == inet.Pair{}:
		return nil, fmt.Errorf("annotation %s is missing", prefix+flannel.PublicIPKeys[inet.IPv4])
	}
	return o, nil
}

func readBackendData(o *plan.Offer, text string, f inet.Family) (err error) {
	if o.BackendType != "vxlan" && o.BackendType != "wireguard" {
		return nil
	}
	var data struct {
		VNI, Port          int
		VtepMAC, PublicKey string
	}
	if err := json.Unmarshal([]byte(text), &data); err != nil {
		return fmt.Errorf("not the JSON of backend %s: %w", o.BackendType, err)
	}
	if o.BackendType == "vxlan" {
		o.VNI = data.VNI
		o.MACs[f], err = parseMAC(data.VtepMAC)
		return err
	}
	o.WireGuardKey, err = inet.CanonicalKey(data.PublicKey)
	if err != nil {
		return errors.New("PublicKey is not a WireGuard key")
	}
	if data.Port < 0 || data.Port > 65535 {
		return fmt.Errorf("%d is not a port", data.Port)
	}
	o.WireGuardPorts[f] = data.Port
	return nil
}

func readOurs(o *plan.Offer, text string) error {
	var ours nodeAnnotation
	if err := json.Unmarshal([]byte(text), &ours); err != nil {
		return err
	}
	switch {
	case ours.BackendType != o.BackendType:
		return nil
	case len(ours.Paths) == 0:
		return errors.New("it lists no path")
	case len(ours.OnLink) > plan.MaxOnLink || len(ours.PodCIDRs) > 2 || len(ours.MACs) > 2:
		return errors.New("a list is too long")
	case slices.ContainsFunc(ours.Addresses, func(a netip.Addr) bool { return !usable(a) }):
		return errors.New("it has an address that no node can have")
	case slices.ContainsFunc(ours.PodCIDRs, func(p netip.Prefix) bool { return !p.IsValid() || p != p.Masked() }):
		return errors.New("it has a podCIDR that is not a network")
	}
	o.Flannel, o.Inherited = false, ours.Inherited
	o.Paths, o.OnLink, o.PodCIDRs = ours.Paths, ours.OnLink, ours.PodCIDRs
	if ours.MTU >= leastMTU {
		o.MTU = ours.MTU // else it is unknown, which is no reason to skip the node
	}
	o.Local, o.VXLANPort = inet.PairOf(ours.Addresses...), ours.VXLANPort
	o.WireGuardPorts = [2]int{int(ours.WireGuardPort), int(ours.WireGuardPort)}
	if o.BackendType != "vxlan" {
		o.VNI = ours.VNI
		for f, text := range ours.MACs {
			o.MACs[f], _ = parseMAC(text) // zero where the family has no tunnel
		}
	}
	return nil
}

// readOperator takes the annotations that an operator sets on our Node.
func readOperator(own *plan.Own, prefix string) {
	read := func(keys [2]string, into *inet.Pair) {
		for _, f := range inet.Families {
			var err error
			into[f], err = parseAddress(own.Annotations[prefix+keys[f]], f)
			if err != nil {
				own.Problem = fmt.Sprintf("annotation %s: %v", prefix+keys[f], err)
			}
		}
	}
	read(flannel.NodePublicIPKeys, &own.Public)
	read(flannel.OverwriteKeys, &own.Overwrite)
}

// parseAddress reads flannel's two spellings of "none" as the zero Addr.
func parseAddress(text string, f inet.Family) (netip.Addr, error) {
	text = strings.TrimSpace(text)
	a, err := netip.ParseAddr(text)
	if text == "" || a.IsUnspecified() {
		return netip.Addr{}, nil
	}
	if err != nil || inet.FamilyOf(a) != f || !usable(a) {
		return netip.Addr{}, fmt.Errorf("%.50q is not a unicast %s address", text, f)
	}
	return a, nil
}

func usable(a netip.Addr) bool {
	return (a.IsGlobalUnicast() || a.Is4() && a.IsLinkLocalUnicast()) && a.Zone() == "" && !a.Is4In6()
}

func parseMAC(text string) (inet.MAC, error) {
	hw, err := net.ParseMAC(text)
	if err != nil || len(hw) != 6 || hw[0]&1 != 0 || inet.MAC(hw) == (inet.MAC{}) {
		return inet.MAC{}, fmt.Errorf("VtepMAC %.30q is not a unicast MAC address", text)
	}
	return inet.MAC(hw), nil
}
