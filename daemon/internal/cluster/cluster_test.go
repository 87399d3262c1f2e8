package cluster

import (
	"maps"
	"net/netip"
	"strings"
	"testing"
	"time"

	"github.com/google/go-cmp/cmp"
	"github.com/google/go-cmp/cmp/cmpopts"
	corev1 "k8s.io/api/core/v1"
	metav1 "k8s.io/apimachinery/pkg/apis/meta/v1"

	"k3snet.io/k3snet/daemon/internal/plan"
	"k3snet.io/k3snet/internal/inet"
)

const prefix = "flannel.alpha.coreos.com/"

var (
	addr4, addr6 = netip.MustParseAddr("192.0.2.1"), netip.MustParseAddr("fd00::1")
	podCIDR      = netip.MustParsePrefix("10.42.1.0/24")
	wgKey        = strings.Repeat("A", 43) + "="
	comparing    = cmp.Options{cmpopts.EquateComparable(netip.Addr{}, netip.Prefix{}), cmpopts.IgnoreFields(plan.Node{}, "Digest")}
)

func vxlanOffer() *plan.Offer {
	return &plan.Offer{
		Paths: []plan.Path{plan.VXLAN, plan.Direct}, BackendType: "vxlan", Public: inet.Pair{addr4, addr6}, Local: inet.Pair{addr4, addr6}, MTU: 1500,
		OnLink: []netip.Prefix{netip.MustParsePrefix("192.0.2.0/24")}, PodCIDRs: []netip.Prefix{podCIDR},
		VNI: 1, VXLANPort: 8472, MACs: [2]inet.MAC{{2, 0, 0, 0, 0, 4}, {2, 0, 0, 0, 0, 6}},
	}
}

func object1() *corev1.Node {
	return &corev1.Node{
		ObjectMeta: metav1.ObjectMeta{
			Name: "n1", UID: "u1", ResourceVersion: "5", CreationTimestamp: metav1.Unix(1000, 0),
			Labels: map[string]string{"k3snet.io/takeover": "", "other": "x"}, Annotations: offerAnnotations(vxlanOffer(), prefix),
		},
		Spec: corev1.NodeSpec{PodCIDR: podCIDR.String()},
		Status: corev1.NodeStatus{
			Addresses:  []corev1.NodeAddress{{Type: "Hostname", Address: "n1"}, {Type: "InternalIP", Address: "192.0.2.1"}, {Type: "ExternalIP", Address: "fd00::1"}},
			Conditions: []corev1.NodeCondition{{Type: "Ready", Status: "True"}, {Type: networkUnavailable, Status: "False", Reason: ReasonUp}},
			Images:     []corev1.ContainerImage{{Names: []string{"a"}}},
		},
	}
}

func encode(t testing.TB, m interface{ Marshal() ([]byte, error) }) []byte {
	data, err := m.Marshal()
	if err != nil {
		t.Fatal(err)
	}
	return data
}

func decode(t *testing.T, o *corev1.Node) *plan.Node {
	d := decoder{self: "n1", prefix: prefix}
	digest, err := d.scan(encode(t, o))
	if err != nil {
		t.Fatal(err)
	}
	return d.build(digest)
}

func TestDecodesWhatKubernetesEncodes(t *testing.T) {
	o := object1()
	o.DeletionTimestamp = new(metav1.Unix(2000, 0))
	want := &plan.Node{
		Name: "n1", UID: "u1", Created: 1000, Deleting: true, PodCIDRs: []netip.Prefix{podCIDR},
		Internal: []netip.Addr{addr4}, External: []netip.Addr{addr6}, Offer: vxlanOffer(),
		Own: &plan.Own{Annotations: o.Annotations, Labels: map[string]string{"k3snet.io/takeover": ""}, Unavailable: "False", Reason: ReasonUp},
	}
	if diff := cmp.Diff(want, decode(t, o), comparing); diff != "" {
		t.Error(diff)
	}
}

func TestOnlyUsedFieldsCountAsAChange(t *testing.T) {
	for _, c := range []struct {
		counts bool
		change func(*corev1.Node)
	}{
		{false, func(o *corev1.Node) { o.ResourceVersion, o.Status.Images = "6", nil }},
		{false, func(o *corev1.Node) { o.Status.Conditions[1].LastHeartbeatTime = metav1.NewTime(time.Now()) }},
		{false, func(o *corev1.Node) { o.Labels["other"], o.Annotations["other"] = "y", "y" }},
		{true, func(o *corev1.Node) { o.UID = "u2" }},
		{true, func(o *corev1.Node) { o.DeletionTimestamp = new(metav1.Unix(2000, 0)) }},
		{true, func(o *corev1.Node) { o.Labels["k3snet.io/takeover"] = "rollback" }},
		{true, func(o *corev1.Node) { o.Annotations[prefix+"public-ipv6"] = "fd00::2" }},
		{true, func(o *corev1.Node) { o.Spec.PodCIDRs = []string{"10.42.1.0/24", "fd00:42::/64"} }},
		{true, func(o *corev1.Node) { o.Status.Addresses[1].Address = "192.0.2.2" }},
		{true, func(o *corev1.Node) { o.Status.Conditions[1].Status = "True" }},
	} {
		d := decoder{self: "n1", prefix: prefix}
		o := object1()
		before, _ := d.scan(encode(t, o))
		c.change(o)
		if after, _ := d.scan(encode(t, o)); (after != before) != c.counts {
			t.Errorf("counts as a change: %t, want %t:\n%s", after != before, c.counts, cmp.Diff(object1(), o))
		}
	}
}

// Other versions, and flannel, read this text.
func TestStoredAnnotations(t *testing.T) {
	stored := map[string]string{
		prefix + "kube-subnet-manager": "true", prefix + "backend-type": "vxlan",
		prefix + "public-ip": "192.0.2.1", prefix + "backend-data": `{"VNI":1,"VtepMAC":"02:00:00:00:00:04"}`,
		prefix + "public-ipv6": "fd00::1", prefix + "backend-v6-data": `{"VNI":1,"VtepMAC":"02:00:00:00:00:06"}`,
		NodeAnnotation: `{"version":1,"backendType":"vxlan","paths":["vxlan","direct"],"addresses":["192.0.2.1","fd00::1"],` +
			`"onLink":["192.0.2.0/24"],"mtu":1500,"podCIDRs":["10.42.1.0/24"],"vni":1,"vxlanPort":8472}`,
	}
	if diff := cmp.Diff(stored, offerAnnotations(vxlanOffer(), prefix)); diff != "" {
		t.Error(diff)
	}
	stored[NodeAnnotation] = strings.Replace(stored[NodeAnnotation], `"version":1`, `"version":2,"later":true`, 1)
	if got, err := parseOffer(stored, prefix); err != nil || !cmp.Equal(got, vxlanOffer(), comparing) {
		t.Errorf("a later version reads as %+v, %v", got, err)
	}

	preferred := vxlanOffer()
	preferred.Paths, preferred.BackendType = []plan.Path{plan.WireGuard, plan.VXLAN}, "wireguard"
	preferred.WireGuardKey, preferred.WireGuardPorts = wgKey, [2]int{51820, 51820}
	if got, err := parseOffer(offerAnnotations(preferred, prefix), prefix); err != nil || !cmp.Equal(got, preferred, comparing) {
		t.Errorf("WireGuard beside VXLAN reads as %+v, %v", got, err)
	}
}

func TestFlannelsOwnAnnotations(t *testing.T) {
	// IPv6-only host-gw, on a node that once ran k3snet with VXLAN.
	got, err := parseOffer(map[string]string{
		prefix + "kube-subnet-manager": "true", prefix + "backend-type": "host-gw", prefix + "public-ip": "0.0.0.0",
		prefix + "backend-data": "null", prefix + "public-ipv6": "fd00::1", NodeAnnotation: offerAnnotations(vxlanOffer(), prefix)[NodeAnnotation],
	}, prefix)
	want := &plan.Offer{Paths: []plan.Path{plan.Direct}, BackendType: "host-gw", Flannel: true, Public: inet.Pair{inet.IPv6: addr6}, Local: inet.Pair{inet.IPv6: addr6}}
	if diff := cmp.Diff(want, got, comparing); err != nil || diff != "" {
		t.Error(diff, err)
	}
}

func TestChangeOfOneFamilyReachesFlannel(t *testing.T) {
	o, offer := object1(), vxlanOffer()
	if patch := Publish(decode(t, o), offer, prefix, true); patch != nil {
		t.Fatalf("nothing differs, but the patch has %v", patch.Describe())
	}
	for _, next := range []string{"192.0.2.7", "192.0.2.8"} {
		offer.Public[inet.IPv4] = netip.MustParseAddr(next)
		before := maps.Clone(o.Annotations)
		for key, value := range Publish(decode(t, o), offer, prefix, true).annotations {
			o.Annotations[key] = *value
		}
		const key = prefix + "backend-v6-data"
		if o.Annotations[key] == before[key] || !strings.HasSuffix(o.Annotations[key], `06"}`) {
			t.Errorf("the IPv6 data went from %q to %q", before[key], o.Annotations[key])
		}
		if patch := Publish(decode(t, o), offer, prefix, true); patch != nil {
			t.Errorf("a second patch has %v", patch.Describe())
		}
	}
}

func FuzzNode(f *testing.F) {
	f.Add(encode(f, object1()))
	f.Fuzz(func(t *testing.T, data []byte) {
		d := decoder{self: "n1", prefix: prefix}
		if digest, err := d.scan(data); err == nil {
			for _, a := range d.build(digest).Addresses() {
				if !usable(a) {
					t.Errorf("the Node has the address %v", a)
				}
			}
		}
	})
}

func TestAnnotateSendsOnlyWhatDiffers(t *testing.T) {
	self := decode(t, object1())
	if patch := Annotate(self, map[string]string{TakeoverKey: "", NodeAnnotation: self.Own.Annotations[NodeAnnotation]}); patch != nil {
		t.Errorf("nothing differs, but the patch has %v", patch.Describe())
	}
	patch := Annotate(self, map[string]string{TakeoverKey: "done", NodeAnnotation: ""})
	if diff := cmp.Diff(map[string]*string{TakeoverKey: new("done"), NodeAnnotation: nil}, patch.annotations); diff != "" {
		t.Error(diff)
	}
}
