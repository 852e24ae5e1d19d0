package interop

import (
	"net"
	"os"
	"path/filepath"
	"syscall"
	"testing"

	"github.com/go-sql-driver/mysql"
	"github.com/stretchr/testify/assert"
	"github.com/stretchr/testify/require"
)

func startMariaDB(t *testing.T) (d *database, source string) {
	t.Helper()
	mariadbd := findProgram(t, "mariadbd", "mariadb-server-core")
	addr, dir := freeAddrs(t, 1)[0], t.TempDir()
	host, port, _ := net.SplitHostPort(addr)
	require.NoError(t, os.Mkdir(filepath.Join(dir, "shop"), 0o700))
	source = "test@tcp(" + addr + ")/shop"
	d = &database{
		// With no grant tables it needs no set-up. Only root's user flag has an effect.
		process: startProcess(t, addr, mariadbd, "--no-defaults", "--skip-grant-tables", "--user=root",
			"--datadir="+dir, "--socket=socket", "--bind-address="+host, "--port="+port, "--innodb-log-file-size=4M"),
		admin: openDB(t, "mysql", source),
	}
	d.waitUntilReady()
	d.exec("CREATE TABLE orders (id int)")
	// A new data directory survives a kill only once it has been flushed.
	d.stop(syscall.SIGTERM)
	d.restart()
	return d, source
}

func TestMariaDB(t *testing.T) {
	require.NoError(t, mysql.SetLogger(new(mysql.NopLogger)))
	d, source := startMariaDB(t)
	const sleep, sleeping = "SELECT sleep(60)", "information_schema.processlist WHERE state = 'User sleep'"
	connect := func(t *testing.T) transaction { return sqlTransaction(openDB(t, "mysql", source)) }

	t.Run("killed in a query", func(t *testing.T) {
		assert.ErrorIs(t, d.insertThroughRestart(t, connect(t), d.stopInQuery(os.Kill, sleep, sleeping)), mysql.ErrInvalidConn)
	})
	for name, interrupt := range map[string]interruption{
		"killed between statements": d.stopBetweenStatements(os.Kill),
		"killed before the commit":  d.stopBeforeCommit(os.Kill),
		"restart in a query":        d.stopInQuery(syscall.SIGTERM, sleep, sleeping),
	} {
		t.Run(name, func(t *testing.T) { _ = d.insertThroughRestart(t, connect(t), interrupt) })
	}
	t.Run("conflicts", func(t *testing.T) { d.assertConflictsAreRetried(t, openDB(t, "mysql", source)) })
	t.Run("a lost commit", func(t *testing.T) { d.assertLostCommitIsNotRepeated(t, openDB(t, "mysql", source), d.kill) })
	t.Run("a mistake", func(t *testing.T) { assertMistakeIsNotRetried(t, connect(t)) })
}
