package remote

import (
	"errors"
	"strings"
	"testing"
)

func TestAClosedKubeletPortIsNamed(t *testing.T) {
	const request = `Internal error occurred: error sending request: Post "https://192.0.2.1:10250/exec/net/k3snet-x/k3snet?output=1": `
	for text, want := range map[string]string{
		request + "dial tcp 192.0.2.1:10250: connect: no route to host": "kubelet at 192.0.2.1:10250 (no route to host); open that port",
		request + "dial tcp [2001:db8::1]:10250: i/o timeout":           "kubelet at [2001:db8::1]:10250 (i/o timeout)",
		// This is the way to the API server itself.
		"dial tcp 192.0.2.9:6443: connect: connection refused": "dial tcp 192.0.2.9:6443",
	} {
		if got := classify(errors.New(text), ""); !strings.Contains(got.Error(), want) {
			t.Errorf("got %q, want %q", got, want)
		}
	}
}
