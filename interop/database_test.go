package interop

import (
	"context"
	"database/sql"
	"os"
	"testing"

	"github.com/stretchr/testify/assert"
	"github.com/stretchr/testify/require"

	"github.com/grpcretry/grpcretry"
)

// A database is an SQL server, with a pool of its own for set-up and checks.
type database struct {
	*process
	admin *sql.DB
}

func openDB(t *testing.T, driver, source string) *sql.DB {
	t.Helper()
	db, err := sql.Open(driver, source)
	require.NoError(t, err)
	t.Cleanup(func() { _ = db.Close() }) // its connections may be dead
	return db
}

func (d *database) waitUntilReady() {
	d.t.Helper()
	waitFor(d.t, "the database to serve", func() bool { return d.admin.PingContext(bounded(d.t)) == nil })
}

func (d *database) restart() {
	d.t.Helper()
	d.start()
	d.waitUntilReady()
}

func (d *database) exec(statement string) {
	d.t.Helper()
	_, err := d.admin.ExecContext(bounded(d.t), statement)
	require.NoError(d.t, err)
}

func (d *database) count(rows string) (n int) {
	d.t.Helper()
	require.NoError(d.t, d.admin.QueryRowContext(bounded(d.t), "SELECT count(*) FROM "+rows).Scan(&n))
	return n
}

// A transaction runs work, which is given a way to run statements, and commits.
type transaction func(ctx context.Context, work func(exec func(string) error) error) error

func sqlTransaction(db *sql.DB) transaction {
	return func(ctx context.Context, work func(func(string) error) error) error {
		tx, err := db.BeginTx(ctx, nil)
		if err != nil {
			return err
		}
		defer tx.Rollback() //nolint:errcheck // It fails after a commit or a lost connection.
		err = work(func(statement string) error {
			_, err := tx.ExecContext(ctx, statement)
			return err
		})
		if err != nil {
			return err
		}
		return tx.Commit()
	}
}

// An interruption stops the server inside a transaction, and returns what the
// client next hears from it.
type interruption func(exec func(string) error) error

func (d *database) stopBetweenStatements(signal os.Signal) interruption {
	return func(exec func(string) error) error {
		d.stop(signal)
		return exec("SELECT 1")
	}
}

func (d *database) stopBeforeCommit(signal os.Signal) interruption {
	return func(func(string) error) error {
		d.stop(signal)
		return nil
	}
}

// stopInQuery waits for the query to appear among the rows of running.
func (d *database) stopInQuery(signal os.Signal, query, running string) interruption {
	return func(exec func(string) error) error {
		result := make(chan error, 1)
		go func() { result <- exec(query) }()
		waitFor(d.t, "the query to run", func() bool { return d.count(running) == 1 })
		d.stop(signal)
		return <-result
	}
}

// insertThroughRestart asserts that Do runs an interrupted transaction once more,
// and returns the error of the first attempt.
func (d *database) insertThroughRestart(t *testing.T, transact transaction, interrupt interruption, opts ...grpcretry.Option) error {
	t.Helper()
	before := d.count("orders")
	var results []error
	err := grpcretry.Do(bounded(t), func(ctx context.Context) error {
		err := transact(ctx, func(exec func(string) error) error {
			if err := exec("INSERT INTO orders VALUES (1)"); err != nil || len(results) > 0 {
				return err
			}
			return interrupt(exec)
		})
		results = append(results, err)
		return err
	}, append(opts, onFirstRetry(d.restart))...)
	if !assert.NoError(t, err) {
		d.restart() // for the cases that follow
	}
	require.Len(t, results, 2, "attempts")
	assert.Equal(t, before+1, d.count("orders"))
	t.Logf("retried %T: %[1]v", results[0])
	return results[0]
}

// assertMistakeIsNotRetried shows that not every error of a driver is retried.
func assertMistakeIsNotRetried(t *testing.T, transact transaction) {
	t.Helper()
	attempts := 0
	err := grpcretry.Do(bounded(t), func(ctx context.Context) error {
		attempts++
		return transact(ctx, func(exec func(string) error) error { return exec("SELECT * FROM no_such_table") })
	})
	assert.ErrorContains(t, err, "no_such_table")
	assert.Equal(t, 1, attempts)
}
