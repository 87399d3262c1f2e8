package watch

import (
	"bufio"
	"context"
	"encoding/binary"
	"errors"
	"fmt"
	"io"
	"iter"
	"slices"

	"google.golang.org/protobuf/encoding/protowire"

	"k3snet.io/k3snet/daemon/internal/kube"
)

const (
	protobufType = "application/vnd.kubernetes.protobuf"
	// maxObject is well above what the API server stores.
	maxObject     = 16 << 20
	envelopeMagic = kube.ProtobufMagic
)

// The field numbers of what wraps an object.
const (
	envelopeObject                       = 2
	listMetadata, listItems, listVersion = 1, 2, 2
	eventType, eventObject, eventRaw     = 1, 2, 1
)

// The field numbers that all objects share.
const (
	ObjectMetadata = 1
	ObjectSpec     = 2
	ObjectStatus   = 3

	MetaName        = 1
	MetaNamespace   = 3
	MetaUID         = 5
	metaVersion     = 6
	MetaCreated     = 8
	MetaDeleted     = 9
	MetaLabels      = 11
	MetaAnnotations = 12
)

// Message is an encoded object, or part of one. Its methods read protobuf.
type Message []byte

// Fields yields each field's payload; for a varint, its encoding. It ends at
// malformed input, which Valid detects.
func (m Message) Fields() iter.Seq2[protowire.Number, Message] {
	return func(yield func(protowire.Number, Message) bool) {
		for rest := m; len(rest) > 0; {
			num, typ, tag := protowire.ConsumeTag(rest)
			if tag < 0 {
				return
			}
			size := protowire.ConsumeFieldValue(num, typ, rest[tag:])
			if size < 0 {
				return
			}
			value := rest[tag : tag+size]
			if typ == protowire.BytesType {
				value, _ = protowire.ConsumeBytes(value)
			}
			if !yield(num, value) {
				return
			}
			rest = rest[tag+size:]
		}
	}
}

// Valid reports whether m is a sequence of whole fields.
func (m Message) Valid() bool {
	for len(m) > 0 {
		_, _, n := protowire.ConsumeField(m)
		if n < 0 {
			return false
		}
		m = m[n:]
	}
	return true
}

// Field returns the first field of that number, or nil.
func (m Message) Field(want protowire.Number) Message {
	for num, value := range m.Fields() {
		if num == want {
			return value
		}
	}
	return nil
}

// Varint returns a field that is a number or a bool, or 0.
func (m Message) Varint(num protowire.Number) int64 {
	v, _ := protowire.ConsumeVarint(m.Field(num))
	return int64(v)
}

// stream reads an answer one message at a time, so that a long list is never
// in memory whole.
type stream struct {
	r   *bufio.Reader
	buf []byte
}

func newStream(r io.Reader) *stream { return &stream{r: bufio.NewReaderSize(r, 32<<10)} }

// next returns the next size bytes, which are valid until the next call.
func (s *stream) next(size uint64) (Message, error) {
	if size > maxObject {
		return nil, fmt.Errorf("%w: an object of %d bytes, where the limit is %d", ErrMalformed, size, maxObject)
	}
	s.buf = slices.Grow(s.buf[:0], int(size))[:size]
	_, err := io.ReadFull(s.r, s.buf)
	return s.buf, err
}

// header reads the number and size of a length-delimited field.
func (s *stream) header() (num protowire.Number, size uint64, err error) {
	tag, err := binary.ReadUvarint(s.r)
	if err != nil {
		return 0, 0, err
	}
	num, typ := protowire.DecodeTag(tag)
	if typ != protowire.BytesType {
		return 0, 0, ErrMalformed
	}
	size, err = binary.ReadUvarint(s.r)
	return num, size, err
}

// openEnvelope reads up to the wrapped object, and returns its size.
func (s *stream) openEnvelope() (uint64, error) {
	if magic, err := s.next(uint64(len(envelopeMagic))); err != nil || string(magic) != envelopeMagic {
		return 0, errors.Join(ErrMalformed, err)
	}
	for {
		num, size, err := s.header()
		if err != nil || num == envelopeObject {
			return size, err
		}
		if _, err := s.next(size); err != nil {
			return 0, err
		}
	}
}

// Get returns the object at path in protobuf form.
func Get(ctx context.Context, client *kube.Client, path string) (Message, error) {
	ctx, cancel := context.WithTimeout(ctx, getTimeout)
	defer cancel()
	body, err := client.Stream(ctx, path, protobufType)
	if err != nil {
		return nil, err
	}
	defer func() { _ = body.Close() }()
	s := newStream(body)
	size, err := s.openEnvelope()
	if err != nil {
		return nil, err
	}
	return s.next(size)
}

func protobufList(body io.Reader, each func(Message) error) (version string, err error) {
	s := newStream(body)
	left, err := s.openEnvelope()
	if err != nil {
		return "", err
	}
	for left > 0 {
		num, size, err := s.header()
		if err != nil {
			return "", err
		}
		value, err := s.next(size)
		if err != nil {
			return "", err
		}
		used := uint64(protowire.SizeTag(num) + protowire.SizeBytes(len(value)))
		if used > left {
			return "", ErrMalformed
		}
		left -= used
		switch num {
		case listMetadata:
			version = string(value.Field(listVersion))
		case listItems:
			if err := each(value); err != nil {
				return "", err
			}
		}
	}
	return version, nil
}

// protobufEvents reads events, each of which is preceded by its length.
func protobufEvents(body io.Reader) func() (event, error) {
	s := newStream(body)
	return func() (event, error) {
		size, err := s.next(4)
		if err != nil {
			return event{}, err
		}
		m, err := s.next(uint64(binary.BigEndian.Uint32(size)))
		if err != nil {
			return event{}, err
		}
		kind, envelope := m.Field(eventType), m.Field(eventObject).Field(eventRaw)
		if len(envelope) < len(envelopeMagic) {
			return event{}, ErrMalformed
		}
		if string(kind) == "ERROR" {
			return event{kind: kind, object: envelope}, nil
		}
		object := envelope[len(envelopeMagic):].Field(envelopeObject)
		meta := object.Field(ObjectMetadata)
		return event{kind, object, meta.Field(MetaNamespace), meta.Field(MetaName), meta.Field(metaVersion)}, nil
	}
}
