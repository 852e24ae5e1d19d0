package protoinfo

import (
	"slices"
	"strings"
	"unicode"

	"google.golang.org/protobuf/reflect/protoreflect"
	"google.golang.org/protobuf/reflect/protoregistry"

	"github.com/grpcretry/grpcretry/internal/spelling"
)

// Misspelt returns the linked service, such as "shop.v1.Orders", that was plainly
// meant by a name whose own service is not linked. A program may call services
// that it does not link, so a doubtful case is not reported.
func Misspelt(name string) (linked string, ok bool) {
	if service, _ := find(name); service != nil {
		return "", false
	}
	service, method := split(strings.ToLower(name))
	var meant []string
	for file := range protoregistry.GlobalFiles.RangeFiles {
		for i := range file.Services().Len() {
			candidate := file.Services().Get(i)
			if isSlipFor(candidate, service, method) {
				meant = append(meant, string(candidate.FullName()))
			}
		}
	}
	if len(meant) == 0 {
		return "", false
	}
	return slices.Min(meant), true // the registry's order is random
}

// isSlipFor takes service and method in lower case.
func isSlipFor(linked protoreflect.ServiceDescriptor, service, method string) bool {
	want := strings.ToLower(string(linked.FullName()))
	if service == want {
		return true
	}
	lacksPackage := strings.HasSuffix(want, "."+service)
	return (lacksPackage || hasTypo(service, want)) && (method == "" || hasMethodLike(linked, method))
}

func hasMethodLike(service protoreflect.ServiceDescriptor, method string) bool {
	for i := range service.Methods().Len() {
		if spelling.Near(method, strings.ToLower(string(service.Methods().Get(i).Name())), 1) {
			return true
		}
	}
	return false
}

// hasTypo reports whether got is want with one edit that is unlikely to make
// another real name.
func hasTypo(got, want string) bool {
	// Other digits mean another version.
	if !spelling.Near(got, want, 1) || digits(got) != digits(want) {
		return false
	}
	gotWords, wantWords := strings.Split(got, "."), strings.Split(want, ".")
	if len(gotWords) != len(wantWords) {
		return true // a dot was lost or added
	}
	for i, word := range gotWords {
		if word != wantWords[i] {
			return isTypoOfWord(word, wantWords[i])
		}
	}
	return false
}

// isTypoOfWord takes two words that are one edit apart.
func isTypoOfWord(got, want string) bool {
	if strings.HasSuffix(got, "service") && strings.HasSuffix(want, "service") {
		got, want = strings.TrimSuffix(got, "service"), strings.TrimSuffix(want, "service")
	}
	if len(want) >= 4 && slices.Equal(sortedBytes(got), sortedBytes(want)) {
		return true // two letters were swapped
	}
	// Real names are often one letter apart if they are short, as Cart and Card
	// are, or if that letter is the first, as in Reader and Leader.
	return len(want) >= 5 && got[0] == want[0]
}

func digits(s string) string {
	return strings.Join(strings.FieldsFunc(s, func(r rune) bool { return !unicode.IsDigit(r) }), "")
}

func sortedBytes(s string) []byte { return slices.Sorted(slices.Values([]byte(s))) }
