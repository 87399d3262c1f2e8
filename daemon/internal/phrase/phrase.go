// Package phrase keeps the lists in messages short.
package phrase

import (
	"fmt"
	"strings"
)

// Most is how many items a list keeps when it is cut.
const Most = 3

// Names joins names, or the first few. One more name is as short as its count.
func Names(names []string) string {
	if len(names) > Most+1 {
		return fmt.Sprintf("%s and %d more", strings.Join(names[:Most], ", "), len(names)-Most)
	}
	return strings.Join(names, ", ")
}

// Clauses joins the first few of total, of which the caller need keep only Most.
func Clauses(first []string, total int) string {
	if total > Most {
		return fmt.Sprintf("%s; and %d more", strings.Join(first[:Most], "; "), total-Most)
	}
	return strings.Join(first, "; ")
}
