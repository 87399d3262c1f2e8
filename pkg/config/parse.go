package config

import "k3snet.io/k3snet/internal/textfile"

// Parse reads the text of a versioned file, as Marshal writes it.
func Parse(text []byte) (Config, error) {
	l := newLoader()
	l.converting = true
	l.read = func(string) ([]byte, error) { return textfile.Clean(text, maxFileSize) }
	loaded, err := l.load([]string{"--config=config.yaml"}, nil, nil)
	return loaded.Config, err
}
