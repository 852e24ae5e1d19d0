package roundtrip

import (
	"net/http"
	"slices"
)

// A SavedHeader is a request's header as its caller set it. A RoundTripper must not
// change a request, but some do. gzhttp sets Accept-Encoding, and if a retry arrives
// with that already set, it leaves the response compressed.
//
// Saving a header of the usual size allocates nothing, since most requests need no retry.
type SavedHeader struct {
	first [8]field
	count int // of first
	rest  []field
}

type field struct {
	name   string
	values []string
}

// Save records header.
func (s *SavedHeader) Save(header http.Header) {
	for name, values := range header {
		if s.count == len(s.first) {
			s.rest = append(s.rest, field{name, values})
			continue
		}
		s.first[s.count] = field{name, values}
		s.count++
	}
}

// Copy returns a new header like the one that was saved.
func (s *SavedHeader) Copy() http.Header {
	header := make(http.Header, s.count+len(s.rest))
	for _, f := range slices.Concat(s.first[:s.count], s.rest) {
		header[f.name] = slices.Clone(f.values)
	}
	return header
}
