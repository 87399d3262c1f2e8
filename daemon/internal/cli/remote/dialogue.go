package remote

import (
	"cmp"
	"context"
	"encoding/json"
	"errors"
	"io"
	"time"
)

// farewell is how long a command may take to end with its input. A server before 1.30 cannot pass that on.
const farewell = 500 * time.Millisecond

var errSilent = errors.New("it does not answer")

// Dialogue is a running command that reads and writes lines of JSON. Its input also ends if its caller dies.
type Dialogue struct {
	input  *io.PipeWriter
	output *json.Decoder
	end    context.CancelCauseFunc
	ended  <-chan struct{}
}

// Open starts "k3snet-daemon args..." on a node, and does not wait. Receive tells of a failure.
func (c *Cluster) Open(ctx context.Context, node string, args ...string) *Dialogue {
	ctx, end := context.WithCancelCause(ctx)
	stdin, input := io.Pipe()
	output, stdout := io.Pipe()
	context.AfterFunc(ctx, func() { _, _ = stdout.CloseWithError(context.Cause(ctx)), input.Close() })
	go func() { end(cmp.Or(c.converse(ctx, node, stdin, stdout, args...), io.ErrUnexpectedEOF)) }()
	return &Dialogue{input, json.NewDecoder(output), end, ctx.Done()}
}

// Ask sends a question, and reads the answer. If that takes longer than patience, it ends the dialogue.
func (d *Dialogue) Ask(question, answer any, patience time.Duration) error {
	defer time.AfterFunc(patience, func() { d.end(errSilent) }).Stop()
	_ = json.NewEncoder(d.input).Encode(question) // the output's end has the reason
	return d.Receive(answer)
}

// Receive waits for the next line.
func (d *Dialogue) Receive(answer any) error { return d.output.Decode(answer) }

// Close lets the command end by itself, since the kubelet logs an error for a session that is cut.
func (d *Dialogue) Close() {
	_ = d.input.Close()
	defer time.AfterFunc(farewell, func() { d.end(nil) }).Stop()
	<-d.ended
}
