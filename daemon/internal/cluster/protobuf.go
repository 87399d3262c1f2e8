package cluster

import (
	"bufio"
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

// The field numbers that all resources share.
const (
	envelopeObject                       = 2
	listMetadata, listItems, listVersion = 1, 2, 2
	eventType, eventObject, eventRaw     = 1, 2, 1

	objectMetadata                                           = 1
	metaName, metaUID, metaVersion, metaCreated, metaDeleted = 1, 5, 6, 8, 9
	metaLabels, metaAnnotations                              = 11, 12
)

var errMalformed = errors.New("the API server sent malformed protobuf")

// message is an encoded protobuf message.
type message []byte

// fields yields each field's payload; for a varint, its encoding. It ends at
// malformed input, which valid detects.
func (m message) fields() iter.Seq2[protowire.Number, message] {
	return func(yield func(protowire.Number, message) bool) {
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

func (m message) valid() bool {
	for len(m) > 0 {
		_, _, n := protowire.ConsumeField(m)
		if n < 0 {
			return false
		}
		m = m[n:]
	}
	return true
}

func (m message) field(want protowire.Number) message {
	for num, value := range m.fields() {
		if num == want {
			return value
		}
	}
	return nil
}

func (m message) varint(num protowire.Number) int64 {
	v, _ := protowire.ConsumeVarint(m.field(num))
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
func (s *stream) next(size uint64) (message, error) {
	if size > maxObject {
		return nil, fmt.Errorf("%w: an object of %d bytes, where the limit is %d", errMalformed, size, maxObject)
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
		return 0, 0, errMalformed
	}
	size, err = binary.ReadUvarint(s.r)
	return num, size, err
}

// openEnvelope reads up to the wrapped object, and returns its size.
func (s *stream) openEnvelope() (uint64, error) {
	if magic, err := s.next(uint64(len(envelopeMagic))); err != nil || string(magic) != envelopeMagic {
		return 0, errors.Join(errMalformed, err)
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

// event reads one event of a watch, which is preceded by its length.
func (s *stream) event() (message, error) {
	size, err := s.next(4)
	if err != nil {
		return nil, err
	}
	return s.next(uint64(binary.BigEndian.Uint32(size)))
}
