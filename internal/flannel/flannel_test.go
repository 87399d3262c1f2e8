package flannel

import (
	"slices"
	"strings"
	"testing"

	"github.com/containernetworking/plugins/pkg/utils"
)

func TestPodNamesAreThoseOfTheReferencePlugins(t *testing.T) {
	for _, id := range []string{"a", strings.Repeat("0123456789abcdef", 4)} {
		want := []string{utils.MustFormatChainNameWithPrefix("cbr0", id, "DN-"), utils.FormatChainName("cbr0", id)}
		if got := PodChains(id); !slices.Equal(got, want) {
			t.Errorf("got chains %v, want %v", got, want)
		}
		if got, want := PodIFB(id), utils.MustFormatHashWithPrefix(15, "bwp", "cbr0"+id); got != want {
			t.Errorf("got IFB %s, want %s", got, want)
		}
	}
}
