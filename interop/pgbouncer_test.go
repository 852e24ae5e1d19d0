package interop

import (
	"context"
	"fmt"
	"net"
	"os"
	"path/filepath"
	"testing"

	"github.com/stretchr/testify/assert"
	"github.com/stretchr/testify/require"

	"github.com/grpcretry/grpcretry"
)

func startPgBouncer(t *testing.T, server *postgres) (source string) {
	t.Helper()
	addr := freeAddrs(t, 1)[0]
	host, port, _ := net.SplitHostPort(addr)
	_, serverPort, _ := net.SplitHostPort(server.addr)
	config := filepath.Join(server.dir, "pgbouncer.ini")
	require.NoError(t, os.WriteFile(config, fmt.Appendf(nil, `[databases]
postgres = host=%[1]s port=%[2]s user=test
[pgbouncer]
listen_addr = %[1]s
listen_port = %[3]s
unix_socket_dir =
auth_type = any
pool_mode = transaction
ignore_startup_parameters = extra_float_digits
`, host, serverPort, port), 0o644))
	startProcess(t, addr, withoutRoot(findProgram(t, "pgbouncer", "pgbouncer"), config)...)
	return "postgres://test@" + addr + "/postgres?sslmode=disable"
}

func TestBehindPgBouncer(t *testing.T) {
	d := startPostgres(t)
	transact := pgxTransaction(startPgBouncer(t, d))
	crashInQuery := d.stopInQuery(crash, postgresSleep, postgresSleeping)

	t.Run("by default", func(t *testing.T) {
		attempts := 0
		err := grpcretry.Do(bounded(t), func(ctx context.Context) error {
			attempts++
			return transact(ctx, crashInQuery)
		})
		d.restart()
		assert.ErrorContains(t, err, "08P01")
		assert.Equal(t, 1, attempts)
	})
	t.Run("with the classifier", func(t *testing.T) {
		assert.ErrorContains(t, d.insertThroughRestart(t, transact, crashInQuery, grpcretry.WithClassifier(classifyBehindPgBouncer)), "08P01")
	})
}
