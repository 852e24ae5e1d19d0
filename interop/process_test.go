package interop

import (
	"bytes"
	"net"
	"os"
	"os/exec"
	"syscall"
	"testing"
	"time"

	"github.com/stretchr/testify/require"
)

// patience bounds every wait. Only a failing test uses it up.
const patience = 30 * time.Second

func waitFor(t *testing.T, what string, done func() bool) {
	t.Helper()
	for deadline := time.Now().Add(patience); !done(); time.Sleep(5 * time.Millisecond) {
		require.True(t, time.Now().Before(deadline), "timed out waiting for %s", what)
	}
}

// missing fails in CI, where a skip would pass unnoticed.
func missing(t *testing.T, what, install string) {
	t.Helper()
	stop := t.Skipf
	if os.Getenv("CI") == "true" {
		stop = t.Fatalf
	}
	stop("%s is missing; install it with: %s", what, install)
}

func findProgram(t *testing.T, name, debianPackage string) string {
	t.Helper()
	// Debian keeps daemons off an ordinary user's PATH.
	for _, candidate := range []string{name, "/usr/sbin/" + name} {
		if path, err := exec.LookPath(candidate); err == nil {
			return path
		}
	}
	missing(t, name, "apt-get install -y --no-install-recommends "+debianPackage)
	return ""
}

// freeAddrs holds each port until it has them all, so that they differ.
func freeAddrs(t *testing.T, n int) (addrs []string) {
	t.Helper()
	for range n {
		listener, err := net.Listen("tcp", "127.0.0.1:0")
		require.NoError(t, err)
		defer listener.Close() //nolint:errcheck // It has had no connection.
		addrs = append(addrs, listener.Addr().String())
	}
	return addrs
}

// dieWithParent covers a test binary that crashes or times out before its
// clean-up. It is nil on a system that cannot do so.
var dieWithParent *syscall.SysProcAttr

// A process is a server that can be killed and started again on its address.
type process struct {
	t       *testing.T
	addr    string
	command []string
	output  bytes.Buffer // read only once it has exited

	cmd    *exec.Cmd
	exited chan struct{}
}

// startProcess returns once the command listens on addr.
func startProcess(t *testing.T, addr string, command ...string) *process {
	t.Helper()
	p := &process{t: t, addr: addr, command: command}
	t.Cleanup(func() {
		p.kill()
		if t.Failed() {
			t.Logf("output of %s:\n%s", command[0], &p.output)
		}
	})
	p.start()
	return p
}

func (p *process) start() {
	p.t.Helper()
	cmd, exited := exec.Command(p.command[0], p.command[1:]...), make(chan struct{})
	cmd.Stdout, cmd.Stderr, cmd.SysProcAttr = &p.output, &p.output, dieWithParent
	require.NoError(p.t, cmd.Start())
	p.cmd, p.exited = cmd, exited
	go func() {
		_ = cmd.Wait() // it ends by being killed
		close(exited)
	}()
	waitFor(p.t, p.command[0]+" to listen", p.listens)
}

func (p *process) listens() bool {
	select {
	case <-p.exited:
		require.FailNow(p.t, "exited at start", "%s: %s", p.command[0], p.cmd.ProcessState)
	default:
	}
	conn, err := net.Dial("tcp", p.addr)
	return err == nil && conn.Close() == nil
}

// kill sends SIGKILL, and returns once the process is gone.
func (p *process) kill() { p.stop(os.Kill) }

func (p *process) stop(signal os.Signal) {
	if p.cmd != nil {
		_ = p.cmd.Process.Signal(signal) // it may be dead already
		<-p.exited
	}
}
