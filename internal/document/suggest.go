package document

import (
	"fmt"
	"strings"
)

// Shorten cuts text from a user to a length that fits in a message.
func Shorten(s string) string {
	const limit = 120
	if len(s) <= limit {
		return s
	}
	return strings.ToValidUTF8(s[:limit], "") + "..."
}

// Suggest says what to write in place of an unknown name.
func Suggest(name string, valid []string) string {
	nearest, similar := Nearest(name, valid)
	if similar {
		return fmt.Sprintf("did you mean %q?", nearest)
	}
	if len(valid) <= 8 {
		return "valid are " + strings.Join(valid, ", ")
	}
	return fmt.Sprintf("the nearest valid one is %q", nearest)
}

// Nearest returns the valid name most like name, and whether it is close
// enough to be what was meant.
func Nearest(name string, valid []string) (nearest string, similar bool) {
	name = fold(Shorten(name))
	best := -1
	for _, candidate := range valid {
		if d := distance(name, fold(candidate)); best < 0 || d < best {
			nearest, best = candidate, d
		}
	}
	return nearest, best >= 0 && best <= (len(name)+2)/3
}

var separators = strings.NewReplacer("-", "", "_", "", " ", "")

func fold(s string) string { return separators.Replace(strings.ToLower(s)) }

// distance is Levenshtein's.
func distance(a, b string) int {
	row := make([]int, len(b)+1)
	for j := range row {
		row[j] = j
	}
	for i := range len(a) {
		diagonal := row[0]
		row[0]++
		for j := range len(b) {
			if a[i] != b[j] {
				diagonal++
			}
			diagonal, row[j+1] = row[j+1], min(diagonal, row[j]+1, row[j+1]+1)
		}
	}
	return row[len(b)]
}
