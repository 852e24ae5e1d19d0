package interop

import (
	"fmt"
	"os"
	"os/exec"
	"path/filepath"
	"testing"

	"github.com/stretchr/testify/require"
	"google.golang.org/grpc/codes"
	"google.golang.org/grpc/status"

	"github.com/grpcretry/grpcretry/internal/testrig/testpb"
)

func writeConfig(t *testing.T, name, format string, args ...any) string {
	t.Helper()
	path := filepath.Join(t.TempDir(), name)
	require.NoError(t, os.WriteFile(path, fmt.Appendf(nil, format, args...), 0o600))
	return path
}

// nginxConfig runs one process, so a kill leaves no worker behind, and moves
// every compiled-in path under the prefix, so it needs no privilege.
const nginxConfig = `
daemon off;
master_process off;
pid nginx.pid;
events {}
http {
	access_log off;
	client_body_temp_path temp;
	fastcgi_temp_path temp;
	proxy_temp_path temp;
	scgi_temp_path temp;
	uwsgi_temp_path temp;
	limit_req_zone $binary_remote_addr zone=tenPerSecond:32k rate=10r/s;
	%s
	server {
		listen %s http2;
		location / {
			grpc_pass grpc://%s;
		}
		%s
	}
}
`

// startNginx returns its address, as the other proxies' functions do.
func startNginx(t *testing.T, backend, directives string) string {
	t.Helper()
	return startNginxWith(t, "", backend, directives)
}

func startNginxWith(t *testing.T, upstreams, backend, directives string) string {
	t.Helper()
	nginx, addr := findProgram(t, "nginx", "nginx"), freeAddrs(t, 1)[0]
	config := writeConfig(t, "nginx.conf", nginxConfig, upstreams, addr, backend, directives)
	startProcess(t, addr, nginx, "-p", filepath.Dir(config), "-c", config, "-e", "stderr")
	return addr
}

// haproxyConfig turns off HAProxy's own retries, which would hide a short outage.
const haproxyConfig = `
global
	maxconn 1000
defaults
	mode http
	retries 0
	timeout connect 5s
	timeout client 1m
	timeout server 1m
listen grpc
	bind %s proto h2
	server only %s proto h2
`

func startHAProxy(t *testing.T, backend string) string {
	t.Helper()
	haproxy, addr := findProgram(t, "haproxy", "haproxy"), freeAddrs(t, 1)[0]
	startProcess(t, addr, haproxy, "-db", "-f", writeConfig(t, "haproxy.cfg", haproxyConfig, addr, backend))
	return addr
}

const (
	traefikConfig = `
[global]
checkNewVersion = false
sendAnonymousUsage = false
[entryPoints.grpc]
address = %q
[providers.file]
filename = %q
watch = false
`
	traefikRoutes = `
[http.routers.all]
rule = 'PathPrefix("/")'
service = "backend"
[[http.services.backend.loadBalancer.servers]]
url = "h2c://%s"
`
)

func startTraefik(t *testing.T, backend string) string {
	t.Helper()
	traefik, err := exec.LookPath("traefik")
	if err != nil {
		t.Skip("traefik is not on PATH; install it with: micromamba create -p DIR -c conda-forge traefik")
	}
	addr, routes := freeAddrs(t, 1)[0], writeConfig(t, "routes.toml", traefikRoutes, backend)
	startProcess(t, addr, traefik, "--configFile", writeConfig(t, "traefik.toml", traefikConfig, addr, routes))

	// It listens before it has its routes. No backend counts a call of this method.
	probe := testpb.NewTestServiceClient(dial(t, addr))
	waitFor(t, "traefik to route", func() bool {
		_, err := probe.Get(bounded(t), new(testpb.Request))
		return status.Code(err) == codes.Unimplemented && status.Convert(err).Message() == "method Get not implemented"
	})
	return addr
}
