// Package interop tests grpcretry against etcd, grpc-js, three proxies, two SQL servers
// and PgBouncer, each a real process on 127.0.0.1. It also runs real HTTP clients over
// Transport. On Debian, from this directory:
//
//	apt-get install -y --no-install-recommends etcd-server nginx haproxy postgresql pgbouncer mariadb-server-core
//	npm ci --prefix grpcjs
//	go test -race -count=1 ./...
//
// The tests of a missing server are skipped, or fail if CI=true. Debian lacks
// Traefik, so its tests are skipped whenever it is not on PATH; conda-forge has it.
package interop
