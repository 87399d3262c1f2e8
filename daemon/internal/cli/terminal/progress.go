package terminal

import (
	"fmt"
	"io"
	"sync"
)

// Progress is a line that rewrites itself. Off a terminal it prints nothing.
// It is safe for concurrent use.
type Progress struct {
	mu          sync.Mutex
	w           io.Writer
	what        string
	done, total int
}

// StartProgress shows "what: 0 of total" on w, which is stderr.
func StartProgress(w io.Writer, what string, total int) *Progress {
	if !steerable(w) {
		w = io.Discard
	}
	p := &Progress{w: w, what: Plain(what), total: total}
	p.show()
	return p
}

// Step counts one as done.
func (p *Progress) Step() {
	p.mu.Lock()
	defer p.mu.Unlock()
	p.done++
	p.show()
}

// End wipes the line.
func (p *Progress) End() { _, _ = io.WriteString(p.w, "\r\x1b[K") }

func (p *Progress) show() { _, _ = fmt.Fprintf(p.w, "\r%s: %d of %d\x1b[K", p.what, p.done, p.total) }
