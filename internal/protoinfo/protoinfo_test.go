package protoinfo

import (
	"strings"
	"testing"

	"github.com/stretchr/testify/assert"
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
	for _, service := range []string{
		"shop.v1.Orders", "shop.v1.Cart", "shop.v1.CartService", "shop.v1.Reader", "billing.v1beta1.Invoices",
		"old.v1.Ledger", "old.v2.Ledger",
	} {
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
			"/shop.v1.Ordres/Create", "/shop.v1.Ordres/", "/shop.v1.Order/", "/shop.v1.Orderss/", "/shop.v1.Ordars/craete",
			"/shpo.v1.Orders/", "/shop.v1Orders/", "/shop.v1..Orders/", "/.shop.v1.Orders/",
			"/shop.v1.orders/Create", "/SHOP.V1.ORDERS/Other", "/Orders/Create", "/orders/", "/v1.Orders/",
		},
		"shop.v1.CartService":      {"/shop.v1.CartServce/", "/shop.v1.CratService/"},
		"billing.v1beta1.Invoices": {"/biling.v1beta1.Invoices/", "/billing.v1bta1.Invoices/"},
		"old.v1.Ledger":            {"/Ledger/"},
		"": {
			"/shop.v1.Orders/", "/shop.v1.Orders/Missing", "/old.v2.Ledger/", // linked
			"/shop.v2.Orders/Create", "/shop.v11.Orders/", "/shop.v1beta1.Orders/", "/shop.Orders/", "/shop.v1.Orders2/",
			"/billing.v1beta2.Invoices/", "/billing.v1beta.Invoices/", "/billing.v1alpha1.Invoices/", "/billing.v1.Invoices/",
			"/shop.v1.Card/Create", "/shop.v1.CardService/", "/shop.v1.Offers/", "/shop.v1.Leader/", "/ship.v1.Orders/",
			"/other.shop.v1.Orders/", "/shop.v1.Order/Track", "/Orders/Track", "/ders/", "/shop.v1./", "//", "",
			"/" + strings.Repeat("a.", 1<<16) + "B/",
		},
	} {
		for _, name := range names {
			got, ok := Misspelt(name)
			assert.Equal(t, want, got, "%.40s", name)
			assert.Equal(t, want != "", ok, "%.40s", name)
		}
	}
}
