package inet

import (
	"errors"
	"testing"
)

func TestKeys(t *testing.T) {
	const usual = "AAECAwQFBgcICQoLDA0ODxAREhMUFRYXGBkaGxwdHh8="
	if key, err := ParseKey(usual); err != nil || key[1] != 1 || key[31] != 31 {
		t.Errorf("got %v, %v", key, err)
	}
	// The last digit has two bits to spare.
	for _, text := range []string{usual, usual + "\n", usual[:42] + "9="} {
		if got, err := CanonicalKey(text); err != nil || got != usual {
			t.Errorf("%q: got %q, %v", text, got, err)
		}
	}
	for _, text := range []string{"", usual[:43], usual[4:], "AAAA" + usual, "!" + usual[1:]} {
		if got, err := CanonicalKey(text); !errors.Is(err, ErrNotAKey) || got != "" {
			t.Errorf("%q: got %q, %v", text, got, err)
		}
	}
}
