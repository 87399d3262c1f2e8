package cluster

import (
	"strings"
	"testing"
)

func TestNoMTUGetsANodeSkipped(t *testing.T) {
	small := vxlanOffer()
	small.MTU = 500
	annotations := offerAnnotations(small, prefix)
	if !strings.Contains(annotations[NodeAnnotation], `"mtu":576`) {
		t.Errorf("an older daemon would refuse %s", annotations[NodeAnnotation])
	}
	annotations[NodeAnnotation] = strings.Replace(annotations[NodeAnnotation], "576", "-1", 1)
	if o, err := parseOffer(annotations, prefix); err != nil || o.MTU != 0 {
		t.Errorf("got %+v, %v", o, err)
	}
}
