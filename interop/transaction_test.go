package interop

import (
	"context"
	"database/sql"
	"errors"
	"fmt"
	"sync"
	"sync/atomic"
	"testing"
	"time"

	"github.com/go-sql-driver/mysql"
	"github.com/stretchr/testify/assert"
	"github.com/stretchr/testify/require"

	"github.com/grpcretry/grpcretry"
)

type sqlStateError interface {
	error
	SQLState() string // pgx and lib/pq both have it
}

// wasRolledBack reports whether the server undid the transaction because of a conflict.
func wasRolledBack(err error) bool {
	if e, ok := errors.AsType[*mysql.MySQLError](err); ok {
		return e.Number == 1213 // deadlock
	}
	e, ok := errors.AsType[sqlStateError](err)
	return ok && (e.SQLState() == "40001" || e.SQLState() == "40P01") // serialization failure, deadlock
}

func classifyTransaction(a grpcretry.Attempt) grpcretry.Class {
	if wasRolledBack(a.Err) {
		return grpcretry.Retryable
	}
	return grpcretry.Terminal
}

func transact(ctx context.Context, db *sql.DB, work func(context.Context, *sql.Tx) error) error {
	return grpcretry.Do(ctx, func(ctx context.Context) error {
		tx, err := db.BeginTx(ctx, &sql.TxOptions{Isolation: sql.LevelSerializable})
		if err != nil {
			return err
		}
		if err := work(ctx, tx); err != nil {
			return errors.Join(err, tx.Rollback())
		}
		return tx.Commit()
	}, grpcretry.WithClassifier(classifyTransaction), grpcretry.WithMaxAttempts(10), grpcretry.WithBackoff(20*time.Millisecond, time.Second))
}

func classifyBehindPgBouncer(a grpcretry.Attempt) grpcretry.Class {
	if e, ok := errors.AsType[sqlStateError](a.Err); ok && e.SQLState() == "08P01" {
		return grpcretry.Retryable
	}
	return grpcretry.Classify(a.Err)
}

// assertConflictsAreRetried has workers add to two rows, in opposite orders. The first
// two each hold one row before they ask for the other, so there is at least one deadlock.
func (d *database) assertConflictsAreRetried(t *testing.T, db *sql.DB) {
	t.Helper()
	const workers, rounds = 4, 10
	d.exec("DROP TABLE IF EXISTS stock")
	d.exec("CREATE TABLE stock (id int PRIMARY KEY, amount int)")
	d.exec("INSERT INTO stock VALUES (0, 0), (1, 0)")
	add := func(ctx context.Context, tx *sql.Tx, id int) error {
		_, err := tx.ExecContext(ctx, fmt.Sprint("UPDATE stock SET amount = amount + 1 WHERE id = ", id))
		return err
	}

	var attempts atomic.Int64
	var running, holding sync.WaitGroup
	holding.Add(2)
	for worker := range workers {
		meet := sync.OnceFunc(func() {
			if worker < 2 {
				holding.Done()
			}
			holding.Wait()
		})
		running.Go(func() {
			if worker >= 2 {
				meet()
			}
			for range rounds {
				assert.NoError(t, transact(bounded(t), db, func(ctx context.Context, tx *sql.Tx) error {
					attempts.Add(1)
					err := add(ctx, tx, worker%2)
					meet()
					if err != nil {
						return err
					}
					return add(ctx, tx, 1-worker%2)
				}))
			}
		})
	}
	running.Wait()
	t.Logf("%d transactions took %d attempts", workers*rounds, attempts.Load())
	assert.Greater(t, int(attempts.Load()), workers*rounds)
	assert.Equal(t, 2, d.count(fmt.Sprint("stock WHERE amount = ", workers*rounds)), "each transaction counted once in each row")
}

// assertLostCommitIsNotRepeated shows that the recipe is safe for work that must not run twice.
func (d *database) assertLostCommitIsNotRepeated(t *testing.T, db *sql.DB, stop func()) {
	t.Helper()
	attempts := 0
	err := transact(bounded(t), db, func(context.Context, *sql.Tx) error {
		attempts++
		stop()
		return nil
	})
	d.restart()
	require.Error(t, err)
	assert.NotErrorAs(t, err, new(*grpcretry.Error))
	assert.Equal(t, 1, attempts)
}
