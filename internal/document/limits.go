package document

import "strings"

const (
	// maxValues bounds one call of Parse. The YAML library takes up to a kilobyte
	// for each, which is five hundred times the text.
	maxValues = 100_000
	// maxAliased bounds the text that aliases stand for, all uses together.
	maxAliased = 1 << 20
)

// CountValues estimates the number of keys and values without parsing: it counts
// the marks that can start one, also in comments and quotes. No text has more
// than three for each.
func CountValues(text []byte) (count int) {
	for i, c := range text {
		// Some of YAML's line breaks lie beyond ASCII.
		endsWord := i+1 == len(text) || text[i+1] <= ' ' || text[i+1] > '~'
		if c == ',' || c == '[' || c == '{' || endsWord && strings.IndexByte("-?:", c) >= 0 {
			count++
		}
	}
	return count
}
