package protoinfo

import (
	"strings"

	"google.golang.org/protobuf/reflect/protoreflect"
	"google.golang.org/protobuf/reflect/protoregistry"

	"github.com/grpcretry/grpcretry/internal/spelling"
)

// Misspelt returns the service that a method's name probably meant, such as
// "shop.v1.Orders" for "/shop.v1.Ordres/Create". It applies only if the named
// service is not linked. The service returned is in the same proto package, has
// the method, and has a name that is at most one edit away, ignoring case.
//
// The rule is narrow because a program may call services that it does not link.
func Misspelt(name string) (meant string, ok bool) {
	if service, _ := find(name); service != nil {
		return "", false
	}
	service, method := split(name)
	written := protoreflect.FullName(service)
	for _, linked := range servicesIn(written.Parent()) {
		hasMethod := linked.Methods().ByName(protoreflect.Name(method)) != nil
		if hasMethod && spelling.Near(strings.ToLower(string(written.Name())), strings.ToLower(string(linked.Name())), 1) {
			return string(linked.FullName()), true
		}
	}
	return "", false
}

// servicesIn lists the linked services of a proto package.
func servicesIn(pkg protoreflect.FullName) []protoreflect.ServiceDescriptor {
	var services []protoreflect.ServiceDescriptor
	protoregistry.GlobalFiles.RangeFilesByPackage(pkg, func(file protoreflect.FileDescriptor) bool {
		for i := range file.Services().Len() {
			services = append(services, file.Services().Get(i))
		}
		return true
	})
	return services
}
