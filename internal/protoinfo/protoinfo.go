// Package protoinfo looks gRPC methods up among the protos linked into the
// program, which are those in protobuf's global registry. Names have the form
// /pkg.Service/Method.
package protoinfo

import (
	"regexp"
	"strings"
	"sync"

	"google.golang.org/protobuf/proto"
	"google.golang.org/protobuf/reflect/protoreflect"
	"google.golang.org/protobuf/reflect/protoregistry"
	"google.golang.org/protobuf/types/descriptorpb"
	"google.golang.org/protobuf/types/known/emptypb"
)

var wellFormed = regexp.MustCompile(`^/[^/\s*]+/[^/\s*]*$`)

// WellFormed reports whether name has the form /pkg.Service/Method, or
// /pkg.Service/ for a whole service.
func WellFormed(name string) bool { return wellFormed.MatchString(name) }

// maxNameLength is the longest name that is looked up, and is far above any real
// one. A proxy's callers choose its method names, and the registry takes quadratic
// time over a name with many dots.
const maxNameLength = 1024

func split(name string) (service, method string) {
	service, method, _ = strings.Cut(strings.TrimPrefix(name, "/"), "/")
	return service, method
}

// find returns nil for a service or a method that is not linked.
func find(name string) (protoreflect.ServiceDescriptor, protoreflect.MethodDescriptor) {
	serviceName, methodName := split(name)
	if len(serviceName) > maxNameLength || len(methodName) > maxNameLength {
		return nil, nil
	}
	found, _ := protoregistry.GlobalFiles.FindDescriptorByName(protoreflect.FullName(serviceName))
	service, ok := found.(protoreflect.ServiceDescriptor)
	if !ok {
		return nil, nil
	}
	return service, service.Methods().ByName(protoreflect.Name(methodName))
}

// Method returns the method's descriptor, or nil if it is not linked.
func Method(name string) protoreflect.MethodDescriptor {
	_, method := find(name)
	return method
}

// Alternatives lists the methods of a linked service that lacks the named
// one. It reports false if the method exists or the service is unknown.
func Alternatives(name string) ([]string, bool) {
	service, method := find(name)
	if service == nil || method != nil {
		return nil, false
	}
	names := make([]string, service.Methods().Len())
	for i := range names {
		names[i] = string(service.Methods().Get(i).Name())
	}
	return names, true
}

// idempotent caches the results of [Idempotent], so that calls do not take the
// registry's global lock. A method that was not found is not cached, since a
// program may register its service later.
var idempotent sync.Map // string to bool

// Idempotent reports whether the method is linked and sets idempotency_level.
func Idempotent(name string) bool {
	if known, ok := idempotent.Load(name); ok {
		return known.(bool)
	}
	method := Method(name)
	if method == nil {
		return false
	}
	options, _ := method.Options().(*descriptorpb.MethodOptions)
	is := options.GetIdempotencyLevel() != descriptorpb.MethodOptions_IDEMPOTENCY_UNKNOWN
	idempotent.Store(name, is)
	return is
}

// NewResponse returns a message that can hold any response of the method. It
// has the method's response type if that is linked. Otherwise it is an Empty,
// which keeps what it is given as unknown fields.
func NewResponse(name string) proto.Message {
	if method := Method(name); method != nil {
		if t, err := protoregistry.GlobalTypes.FindMessageByName(method.Output().FullName()); err == nil {
			return t.New().Interface()
		}
	}
	return new(emptypb.Empty)
}
