package interop

import (
	"context"
	"fmt"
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

const postgresSleep, postgresSleeping = "SELECT pg_sleep(60)", "pg_stat_activity WHERE wait_event = 'PgSleep'"

func postgresCommand(t *testing.T, program string, args ...string) []string {
	t.Helper()
	if inDebian, _ := filepath.Glob("/usr/lib/postgresql/*/bin/" + program); len(inDebian) > 0 {
		program = slices.Max(inDebian)
	}
	return withoutRoot(append([]string{findProgram(t, program, "postgresql")}, args...)...)
}

// withoutRoot drops root's privilege, since PostgreSQL and PgBouncer refuse to run with it.
func withoutRoot(command ...string) []string {
	if os.Geteuid() != 0 {
		return command
	}
	return append([]string{"setpriv", "--reuid=nobody", "--regid=nogroup", "--clear-groups", "--pdeathsig=KILL"}, command...)
}

type postgres struct {
	*database
	dir                  string // which any user can write to
	source, socketSource string
}

func startPostgres(t *testing.T) *postgres {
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
	source := "postgres://test@" + addr + "/postgres?sslmode=disable"
	d := &database{
		process: startProcess(t, addr, postgresCommand(t, "postgres", "-D", data, "-h", host, "-p", port, "-k", dir, "-F", "-c", "deadlock_timeout=20ms")...),
		admin:   openDB(t, "postgres", source),
	}
	t.Cleanup(func() { d.stop(crash) }) // SIGKILL would leave its shared memory behind
	d.waitUntilReady()
	d.exec("CREATE TABLE orders (id int)")
	return &postgres{d, dir, source, fmt.Sprintf("host=%s port=%s user=test dbname=postgres sslmode=disable", dir, port)}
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
	d := startPostgres(t)
	const sleep, sleeping = postgresSleep, postgresSleeping
	throughSQL := func(driver string) func(*testing.T, string) transaction {
		return func(t *testing.T, source string) transaction { return sqlTransaction(openDB(t, driver, source)) }
	}

	for driver, connectTo := range map[string]func(t *testing.T, source string) transaction{
		"pgx":                    func(_ *testing.T, source string) transaction { return pgxTransaction(source) },
		"pgx under database-sql": throughSQL("pgx"),
		"lib-pq":                 throughSQL("postgres"),
	} {
		connect := func(t *testing.T) transaction { return connectTo(t, d.source) }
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
		t.Run(driver+"/connecting during a shutdown", func(t *testing.T) { connectDuringShutdown(t, d.database, d.source, connect(t)) })
		t.Run(driver+"/connecting to a Unix socket that is gone", func(t *testing.T) {
			d.stop(fastShutdown)
			assert.ErrorIs(t, connectOnRetry(t, connectTo(t, d.socketSource), d.restart), os.ErrNotExist)
		})
		t.Run(driver+"/a mistake", func(t *testing.T) { assertMistakeIsNotRetried(t, connect(t)) })
	}
	for _, driver := range []string{"pgx", "postgres"} {
		t.Run(driver+"/conflicts", func(t *testing.T) { d.assertConflictsAreRetried(t, openDB(t, driver, d.source)) })
		t.Run(driver+"/a lost commit", func(t *testing.T) {
			d.assertLostCommitIsNotRepeated(t, openDB(t, driver, d.source), func() { d.stop(crash) })
		})
	}
}

func connectDuringShutdown(t *testing.T, d *database, source string, transact transaction) {
	t.Helper()
	lastClient, err := pgx.Connect(bounded(t), source)
	require.NoError(t, err)
	defer lastClient.Close(t.Context()) //nolint:errcheck // The connection is lost by then.
	require.NoError(t, d.cmd.Process.Signal(afterLastClient))
	waitFor(t, "the shutdown to begin", func() bool { return pgxTransaction(source)(bounded(t), doNothing) != nil })

	assert.ErrorContains(t, connectOnRetry(t, transact, func() {
		d.stop(fastShutdown)
		d.restart()
	}), "57P03")
}

func doNothing(func(string) error) error { return nil }

// connectOnRetry asserts that Do succeeds on its second attempt, before which it runs
// restart. It returns the error of the first.
func connectOnRetry(t *testing.T, transact transaction, restart func()) error {
	t.Helper()
	var results []error
	require.NoError(t, grpcretry.Do(bounded(t), func(ctx context.Context) error {
		results = append(results, transact(ctx, doNothing))
		return results[len(results)-1]
	}, onFirstRetry(restart)))
	require.Len(t, results, 2, "attempts")
	return results[0]
}
