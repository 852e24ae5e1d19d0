// Demo prints a timeline of real gRPC calls to a failing server in this process.
package main

import (
	"context"
	"fmt"
	"io"
	"log"
	"os"
	"time"

	"google.golang.org/grpc/status"

	"github.com/grpcretry/grpcretry"
	"github.com/grpcretry/grpcretry/internal/testrig/testpb"
	"github.com/grpcretry/grpcretry/internal/testserver"
)

func main() {
	if err := run(os.Stdout); err != nil {
		log.Fatal(err)
	}
}

func run(out io.Writer) error {
	for _, scene := range scenes {
		if err := scene.play(log.New(out, "", 0)); err != nil {
			return err
		}
	}
	return nil
}

// A scene is a server's misbehaviour, and a client's calls that meet it.
type scene struct {
	title  string
	script testserver.Script
	act    func(context.Context, *stage) (string, error)
}

type stage struct {
	testpb.TestServiceClient
	server *testserver.Server
	out    *log.Logger
	start  time.Time
	quiet  bool // too many calls to narrate
}

func (sc scene) play(out *log.Logger) error {
	s := &stage{server: testserver.Start(sc.script), out: out, start: time.Now()}
	defer s.server.Stop()
	conn, err := s.server.Dial(grpcretry.DialOptions(grpcretry.WithObserver(s.narrate))...)
	if err != nil {
		return err
	}
	s.TestServiceClient = testpb.NewTestServiceClient(conn)

	out.Print(sc.title)
	outcome, err := sc.act(context.Background(), s)
	if err != nil {
		outcome = status.Code(err).String()
	}
	s.say("=> %s (attempts at the server: %d)\n\n", outcome, s.server.Count())
	return conn.Close()
}

func (s *stage) say(format string, args ...any) {
	s.out.Printf("%6d ms  %s", time.Since(s.start).Milliseconds(), fmt.Sprintf(format, args...))
}

func (s *stage) narrate(_ context.Context, e grpcretry.Event) {
	number, delay := e.Attempt.Number, e.Delay.Round(time.Millisecond)
	switch {
	case s.quiet:
	case e.Reason != nil:
		s.say("giving up: %v", e.Reason)
	case e.Kind == grpcretry.EventHedge:
		s.say("no answer in %v, so attempt %d races it", delay, number)
	case e.Cause == grpcretry.CauseReconnect:
		s.say("attempt %d cannot be sent, waiting up to %v for the connection", number, delay)
	case e.Kind != grpcretry.EventEnd:
		s.say("attempt %d: %v, %v in %v (%v)", number, status.Code(e.Attempt.Err), e.Kind, delay, e.Cause)
	}
}
