package interop

import (
	"context"
	"net"
	"os"
	"os/exec"
	"path/filepath"
	"slices"
	"syscall"
	"testing"

	"github.com/jackc/pgx/v5"
	_ "github.com/jackc/pgx/v5/stdlib"
	_ "github.com/lib/pq"
	"github.com/stretchr/testify/assert"
	"github.com/stretchr/testify/require"

	"github.com/grpcretry/grpcretry"
)

// PostgreSQL's ways to shut down.
const (
	afterLastClient = syscall.SIGTERM
	fastShutdown    = syscall.SIGINT // as in a restart
	crash           = syscall.SIGQUIT
)

// postgresCommand drops root's privilege, since PostgreSQL refuses to run with it.
func postgresCommand(t *testing.T, program string, args ...string) []string {
	t.Helper()
	if inDebian, _ := filepath.Glob("/usr/lib/postgresql/*/bin/" + program); len(inDebian) > 0 {
		program = slices.Max(inDebian)
	}
	command := append([]string{findProgram(t, program, "postgresql")}, args...)
	if os.Geteuid() != 0 {
		return command
	}
	return append([]string{"setpriv", "--reuid=nobody", "--regid=nogroup", "--clear-groups", "--pdeathsig=KILL"}, command...)
}

func startPostgres(t *testing.T) (d *database, source string) {
	t.Helper()
	// Another user cannot enter t.TempDir.
	dir, err := os.MkdirTemp("", "postgres")
	require.NoError(t, err)
	t.Cleanup(func() { assert.NoError(t, os.RemoveAll(dir)) })
	require.NoError(t, os.Chmod(dir, 0o777|os.ModeSticky))
	data := filepath.Join(dir, "data")

	initdb := postgresCommand(t, "initdb", "-D", data, "-U", "test", "--auth=trust", "--no-sync", "--no-locale")
	output, err := exec.Command(initdb[0], initdb[1:]...).CombinedOutput()
	require.NoError(t, err, "%s", output)

	addr := freeAddrs(t, 1)[0]
	host, port, _ := net.SplitHostPort(addr)
	source = "postgres://test@" + addr + "/postgres?sslmode=disable"
	d = &database{
		process: startProcess(t, addr, postgresCommand(t, "postgres", "-D", data, "-h", host, "-p", port, "-k", "", "-F")...),
		admin:   openDB(t, "postgres", source),
	}
	t.Cleanup(func() { d.stop(crash) }) // SIGKILL would leave its shared memory behind
	d.waitUntilReady()
	d.exec("CREATE TABLE orders (id int)")
	return d, source
}

func pgxTransaction(source string) transaction {
	return func(ctx context.Context, work func(func(string) error) error) error {
		conn, err := pgx.Connect(ctx, source)
		if err != nil {
			return err
		}
		defer conn.Close(ctx) //nolint:errcheck // The connection may be lost.
		return pgx.BeginFunc(ctx, conn, func(tx pgx.Tx) error {
			return work(func(statement string) error {
				_, err := tx.Exec(ctx, statement)
				return err
			})
		})
	}
}

func TestPostgres(t *testing.T) {
	d, source := startPostgres(t)
	const sleep, sleeping = "SELECT pg_sleep(60)", "pg_stat_activity WHERE wait_event = 'PgSleep'"
	throughSQL := func(driver string) func(*testing.T) transaction {
		return func(t *testing.T) transaction { return sqlTransaction(openDB(t, driver, source)) }
	}

	for driver, connect := range map[string]func(*testing.T) transaction{
		"pgx":                    func(*testing.T) transaction { return pgxTransaction(source) },
		"pgx under database-sql": throughSQL("pgx"),
		"lib-pq":                 throughSQL("postgres"),
	} {
		for name, interrupt := range map[string]interruption{
			"restart in a query":         d.stopInQuery(fastShutdown, sleep, sleeping),
			"restart between statements": d.stopBetweenStatements(fastShutdown),
			"restart before the commit":  d.stopBeforeCommit(fastShutdown),
			"crash in a query":           d.stopInQuery(crash, sleep, sleeping),
			"crash between statements":   d.stopBetweenStatements(crash),
			"crash before the commit":    d.stopBeforeCommit(crash),
		} {
			t.Run(driver+"/"+name, func(t *testing.T) { _ = d.insertThroughRestart(t, connect(t), interrupt) })
		}
		t.Run(driver+"/connecting during a shutdown", func(t *testing.T) { connectDuringShutdown(t, d, source, connect(t)) })
		t.Run(driver+"/a mistake", func(t *testing.T) { assertMistakeIsNotRetried(t, connect(t)) })
	}
}

func connectDuringShutdown(t *testing.T, d *database, source string, transact transaction) {
	t.Helper()
	lastClient, err := pgx.Connect(bounded(t), source)
	require.NoError(t, err)
	defer lastClient.Close(t.Context()) //nolint:errcheck // The connection is lost by then.
	require.NoError(t, d.cmd.Process.Signal(afterLastClient))
	doNothing := func(func(string) error) error { return nil }
	waitFor(t, "the shutdown to begin", func() bool { return pgxTransaction(source)(bounded(t), doNothing) != nil })

	var results []error
	require.NoError(t, grpcretry.Do(bounded(t), func(ctx context.Context) error {
		results = append(results, transact(ctx, doNothing))
		return results[len(results)-1]
	}, onFirstRetry(func() {
		d.stop(fastShutdown)
		d.restart()
	})))
	require.Len(t, results, 2, "attempts")
	assert.ErrorContains(t, results[0], "57P03")
}
