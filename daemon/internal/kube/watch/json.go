package watch

import (
	"encoding/json"
	"errors"
	"fmt"
	"io"
)

// jsonStream reads an answer one value at a time, each of a bounded size.
type jsonStream struct {
	limit   *io.LimitedReader
	decoder *json.Decoder
}

func newJSONStream(r io.Reader) jsonStream {
	limit := &io.LimitedReader{R: r, N: maxObject}
	return jsonStream{limit, json.NewDecoder(limit)}
}

func (s jsonStream) next(value any) error {
	s.limit.N = maxObject
	err := s.decoder.Decode(value)
	_, syntax := errors.AsType[*json.SyntaxError](err)
	_, mismatch := errors.AsType[*json.UnmarshalTypeError](err)
	switch {
	case err != nil && s.limit.N == 0:
		return fmt.Errorf("%w: an object of more than %d bytes", ErrMalformed, maxObject)
	case syntax || mismatch:
		return fmt.Errorf("%w: %w", ErrMalformed, err)
	}
	return err
}

// within reads an object or an array, which starts with open, by calling member for as long as there is more.
func (s jsonStream) within(open json.Delim, member func() error) error {
	token, err := s.decoder.Token()
	if err == nil && token != open {
		return ErrMalformed
	}
	for err == nil && s.decoder.More() {
		err = member()
	}
	if err == nil {
		_, err = s.decoder.Token()
	}
	return err
}

func jsonList(body io.Reader, each func(Message) error) (version string, err error) {
	s := newJSONStream(body)
	var meta struct{ ResourceVersion string }
	var raw json.RawMessage
	err = s.within('{', func() error {
		switch key, err := s.decoder.Token(); {
		case err != nil:
			return err
		case key == "metadata":
			return s.next(&meta)
		case key != "items":
			return s.next(&raw)
		}
		return s.within('[', func() error {
			if err := s.next(&raw); err != nil {
				return err
			}
			return each(Message(raw))
		})
	})
	return meta.ResourceVersion, err
}

func jsonEvents(body io.Reader) func() (event, error) {
	s := newJSONStream(body)
	return func() (event, error) {
		var e struct {
			Type   string
			Object json.RawMessage
		}
		if err := s.next(&e); err != nil {
			return event{}, err
		}
		var object struct {
			Metadata struct{ Namespace, Name, ResourceVersion string }
		}
		if err := json.Unmarshal(e.Object, &object); err != nil {
			return event{}, fmt.Errorf("%w: %w", ErrMalformed, err)
		}
		meta := object.Metadata
		return event{Message(e.Type), Message(e.Object), Message(meta.Namespace), Message(meta.Name), Message(meta.ResourceVersion)}, nil
	}
}
