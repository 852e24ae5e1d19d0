package protoinfo

import (
	"strings"
	"testing"

	"github.com/stretchr/testify/assert"
	"github.com/stretchr/testify/require"
	_ "google.golang.org/grpc/health" // links grpc.health.v1.Health
	"google.golang.org/protobuf/reflect/protodesc"
	"google.golang.org/protobuf/reflect/protoregistry"
	"google.golang.org/protobuf/types/descriptorpb"
)

// The longest names that are looked up.
var (
	longestService = "long." + strings.Repeat("s", maxNameLength-len("long."))
	longestMethod  = strings.Repeat("m", maxNameLength)
)

func init() {
	for _, service := range []string{"shop.v1.Orders", "shop.v1.Cart", "shop.v1.Carts", "shop.v1.CartService"} {
		link(service, "Create")
	}
	link(longestService, longestMethod, longestMethod+"m")
	link(longestService+"s", "Create")
}

// link registers a service whose methods are idempotent.
func link(fullName string, methods ...string) {
	dot := strings.LastIndexByte(fullName, '.')
	service := &descriptorpb.ServiceDescriptorProto{Name: new(fullName[dot+1:])}
	for _, method := range methods {
		service.Method = append(service.Method, &descriptorpb.MethodDescriptorProto{
			Name: new(method), InputType: new(".google.protobuf.Empty"), OutputType: new(".google.protobuf.Empty"),
			Options: &descriptorpb.MethodOptions{IdempotencyLevel: descriptorpb.MethodOptions_IDEMPOTENT.Enum()},
		})
	}
	file, err := protodesc.NewFile(&descriptorpb.FileDescriptorProto{
		Name: new(fullName + ".proto"), Package: new(fullName[:dot]),
		Dependency: []string{"google/protobuf/empty.proto"},
		Service:    []*descriptorpb.ServiceDescriptorProto{service},
	}, protoregistry.GlobalFiles)
	if err == nil {
		err = protoregistry.GlobalFiles.RegisterFile(file)
	}
	if err != nil {
		panic(err)
	}
}

// Only a linked name can show that the registry was not asked.
func TestHugeNamesAreNeitherLookedUpNorKept(t *testing.T) {
	for name, want := range map[string]bool{
		"/" + longestService + "/" + longestMethod:       true,
		"/" + longestService + "/" + longestMethod + "m": false,
		"/" + longestService + "s/Create":                false,
		"/" + strings.Repeat("a.", 1<<20) + "B/Create":   false,
	} {
		assert.Equal(t, want, Idempotent(name), "%.20s of %d bytes", name, len(name))
		_, kept := idempotent.Load(name)
		assert.Equal(t, want, kept, "%.20s of %d bytes", name, len(name))
	}
}

func TestMisspelt(t *testing.T) {
	for want, names := range map[string][]string{
		"shop.v1.Orders": {
			"/shop.v1.Ordres/Create", "/shop.v1.Order/Create", "/shop.v1.Orderss/Create", "/shop.v1.Ordars/Create",
			"/shop.v1.orders/Create", "/shop.v1.ORDERS/Create",
		},
		"shop.v1.CartService": {"/shop.v1.CartServce/Create", "/shop.v1.CratService/Create"},
		"": {
			// The service is linked.
			"/shop.v1.Orders/Create", "/shop.v1.Orders/Missing", "/shop.v1.Cart/Create", "/shop.v1.Carts/Create",
			// The package is another one.
			"/shop.v2.Orders/Create", "/shpo.v1.Orders/Create", "/other.shop.v1.Orders/Create", "/v1.Orders/Create", "/Orders/Create",
			// The linked service lacks the method, or no method is named.
			"/shop.v1.Order/Track", "/shop.v1.Order/Craete", "/shop.v1.Order/",
			// The name is not close.
			"/shop.v1.Offers/Create", "/shop.v1./Create", "//", "", "/" + strings.Repeat("a.", 1<<16) + "B/Create",
		},
	} {
		for _, name := range names {
			got, ok := Misspelt(name)
			assert.Equal(t, want, got, "%.40s", name)
			assert.Equal(t, want != "", ok, "%.40s", name)
		}
	}
}

func TestOwnHealthServiceIsNotTakenForGRPCs(t *testing.T) {
	require.NotNil(t, Method("/grpc.health.v1.Health/Check"))
	meant, ok := Misspelt("/health.v1.Health/Check")
	assert.False(t, ok, "taken for %s", meant)
}
