package nodesfile

import (
	"bytes"
	"encoding/json"
	"regexp"
	"slices"
)

// The YAML library has no streaming interface, and its tree takes some twenty
// times the size of the text. So the list is cut between entries, and parsed a
// batch at a time.
const batchSize = 32 << 10

// A batch is a run of whole entries.
type batch struct {
	text   []byte
	offset int // lines of the file before it
	json   bool
}

// list returns the entries as a document of their own.
func (b batch) list() []byte {
	if b.json {
		return slices.Concat([]byte("["), bytes.TrimRight(b.text, ", \t\n"), []byte("]"))
	}
	return b.text
}

// split takes the entries out of text. The frame is what remains, with its
// line numbers kept. A layout that is not recognised stays in the frame whole.
func split(text []byte) (frame []byte, batches []batch) {
	cuts, isJSON := jsonCuts(text), true
	if cuts == nil {
		cuts, isJSON = yamlCuts(text), false
	}
	if len(cuts) <= 2 {
		return text, nil
	}
	newline := []byte("\n")
	before, after := text[:cuts[0]], text[cuts[len(cuts)-1]:]
	first := bytes.Count(before, newline)
	offset := first
	for i := range len(cuts) - 1 {
		b := batch{text: text[cuts[i]:cuts[i+1]], offset: offset, json: isJSON}
		batches = append(batches, b)
		offset += bytes.Count(b.text, newline)
	}
	return slices.Concat(before, bytes.Repeat(newline, offset-first), after), batches
}

// cutAt notes an entry's start if the batch before it is full.
func cutAt(cuts []int, start int) []int {
	if len(cuts) == 0 || start-cuts[len(cuts)-1] >= batchSize {
		return append(cuts, start)
	}
	return cuts
}

// jsonCuts returns the start of each batch and the end of the last.
func jsonCuts(text []byte) (cuts []int) {
	d := json.NewDecoder(bytes.NewReader(text))
	for _, want := range []json.Token{json.Delim('{'), "nodes", json.Delim('[')} {
		if got, err := d.Token(); err != nil || got != want {
			return nil
		}
	}
	var entry json.RawMessage
	end := 0
	for d.More() {
		if d.Decode(&entry) != nil {
			return nil
		}
		end = int(d.InputOffset())
		cuts = cutAt(cuts, end-len(entry))
	}
	return append(cuts, end)
}

var (
	listKey    = regexp.MustCompile(`^(nodes|"nodes"|'nodes') *:(\s+#.*)?\s*$`)
	entryStart = regexp.MustCompile(`^-(\s|$)`)
)

// yamlCuts is jsonCuts for a block list, where a dash at the list's own
// indentation can only start an entry.
func yamlCuts(text []byte) (cuts []int) {
	inList, listIndent, pos := false, -1, 0
	for line := range bytes.Lines(text) {
		content := bytes.TrimLeft(line, " ")
		indent := len(line) - len(content)
		switch trimmed := bytes.TrimSpace(content); {
		case len(trimmed) == 0 || trimmed[0] == '#':
		case !inList:
			inList = listKey.Match(line)
		case (listIndent < 0 || indent == listIndent) && entryStart.Match(content):
			listIndent = indent
			cuts = cutAt(cuts, pos)
		case listIndent < 0:
			return nil
		case indent == 0 && trimmed[0] != ']' && trimmed[0] != '}':
			return append(cuts, pos)
		}
		pos += len(line)
	}
	return append(cuts, pos)
}
