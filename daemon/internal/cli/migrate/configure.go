package migrate

import (
	"context"
	"crypto/sha256"
	"fmt"
	"slices"
	"strings"
)

// migratedAnnotation lists the keys that migrate has set in our ConfigMap. The
// chart keeps those as they are, unless its values name them.
const migratedAnnotation = "k3snet.io/migrated"

// configure stores our file and has the DaemonSet restart its pods for it. The
// second step does not depend on the first, which an earlier run may have made.
func (m *migration) configure(ctx context.Context, s *settings) error {
	if s.inUse {
		return nil
	}
	if s.text != s.file.text {
		keys := object{migratedAnnotation: addKeys(s.file.annotations[migratedAnnotation], s.changes)}
		patch := object{"metadata": object{"annotations": keys}, "data": object{s.file.key: s.text}}
		if err := m.patch(ctx, s.file.apiPath, patch, nil); err != nil {
			return fmt.Errorf("writing ConfigMap %s: %w", s.file.configMap, err)
		}
	}
	sum := sha256.Sum256([]byte(s.text))
	template := object{"metadata": object{"annotations": object{checksumAnnotation: fmt.Sprintf("%x", sum[:8])}}}
	if err := m.patch(ctx, m.ours.path(), object{"spec": object{"template": template}}, m.ours); err != nil {
		return err
	}
	for _, path := range []string{s.file.apiPath, m.ours.path()} {
		if err := m.await(ctx, func() error { return m.api.Disown(ctx, path) }); err != nil {
			return err
		}
	}
	return nil
}

// addKeys adds the dotted keys of changedLines to a list with commas.
func addKeys(list string, lines []string) string {
	keys := strings.FieldsFunc(list, func(r rune) bool { return r == ',' })
	section := ""
	for _, line := range lines {
		switch key, value, _ := strings.Cut(line, ":"); {
		case strings.HasPrefix(key, " "):
			keys = append(keys, section+"."+strings.TrimSpace(key))
		case value == "":
			section = key
		default:
			keys = append(keys, key)
		}
	}
	slices.Sort(keys)
	return strings.Join(slices.Compact(keys), ",")
}
