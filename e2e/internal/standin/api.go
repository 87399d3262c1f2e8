package main

import (
	"bytes"
	"encoding/json"
	"fmt"
	"io"
	"net/http"
	"net/netip"
	"time"

	"k8s.io/client-go/rest"
	"k8s.io/client-go/tools/clientcmd"
)

const prefix = "flannel.alpha.coreos.com/"

type node struct {
	Metadata struct {
		Name        string
		Annotations map[string]string
	}
	Spec struct{ PodCIDRs []netip.Prefix }
}

func (n node) subnet(v6 bool) netip.Prefix {
	for _, p := range n.Spec.PodCIDRs {
		if p.Addr().Is6() == v6 {
			return p
		}
	}
	return netip.Prefix{}
}

// leases returns one lease per family, or nil for a node that flannel skips.
func (n node) leases(backendType string, families []family) []lease {
	a := n.Metadata.Annotations
	if a[prefix+"kube-subnet-manager"] != "true" || a[prefix+"backend-type"] != backendType {
		return nil
	}
	var leases []lease
	for _, f := range families {
		public, err := netip.ParseAddr(a[f.addressKey()])
		subnet := n.subnet(f.v6)
		if err != nil || !subnet.IsValid() || subnet == f.subnet {
			return nil
		}
		leases = append(leases, lease{subnet, public, a[f.dataKey()]})
	}
	return leases
}

type client struct {
	host string
	http *http.Client
}

func connect(kubeconfig string) (*client, error) {
	config, err := clientcmd.BuildConfigFromFlags("", kubeconfig)
	if err != nil {
		return nil, err
	}
	config.Timeout = 10 * time.Second
	h, err := rest.HTTPClientFor(config)
	return &client{config.Host, h}, err
}

func (c *client) do(method, path string, body []byte, out any) error {
	req, err := http.NewRequest(method, c.host+path, bytes.NewReader(body))
	if err != nil {
		return err
	}
	req.Header.Set("Content-Type", "application/strategic-merge-patch+json")
	resp, err := c.http.Do(req)
	if err != nil {
		return err
	}
	defer func() { _ = resp.Body.Close() }()
	text, err := io.ReadAll(resp.Body)
	if err != nil {
		return err
	}
	if resp.StatusCode != http.StatusOK {
		return fmt.Errorf("%s %s: %s", method, path, text)
	}
	return json.Unmarshal(text, out)
}

func (c *client) publish(name string, annotations map[string]string) error {
	patch, err := json.Marshal(map[string]any{
		"metadata": map[string]any{"annotations": annotations},
		"status": map[string]any{"conditions": []map[string]string{
			{"type": "NetworkUnavailable", "status": "False", "reason": "FlannelIsUp", "message": "Flannel is running on this node"},
		}},
	})
	if err != nil {
		return err
	}
	return c.do(http.MethodPatch, "/api/v1/nodes/"+name+"/status", patch, &node{})
}
