package inet

import (
	"encoding/base64"
	"errors"
)

// ErrNotAKey never repeats the text, which may be a secret with a typo.
var ErrNotAKey = errors.New("not a WireGuard key: 32 bytes in base64, 44 characters in all")

// ParseKey reads a WireGuard key: private, public or preshared.
func ParseKey(text string) ([32]byte, error) {
	key, err := base64.StdEncoding.DecodeString(text)
	if err != nil || len(key) != 32 {
		return [32]byte{}, ErrNotAKey
	}
	return [32]byte(key), nil
}

// CanonicalKey returns the usual one of a WireGuard key's several spellings, so
// that keys can be compared as text.
func CanonicalKey(text string) (string, error) {
	key, err := ParseKey(text)
	if err != nil {
		return "", err
	}
	return base64.StdEncoding.EncodeToString(key[:]), nil
}
