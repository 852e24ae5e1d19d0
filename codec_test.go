package grpcretry_test

import (
	"io"
	"testing"
	"testing/synctest"

	"github.com/stretchr/testify/assert"
	"github.com/stretchr/testify/require"
	"google.golang.org/grpc"
	"google.golang.org/grpc/codes"
	"google.golang.org/grpc/encoding"
	"google.golang.org/grpc/mem"
	"google.golang.org/protobuf/proto"

	"github.com/grpcretry/grpcretry"
	"github.com/grpcretry/grpcretry/internal/testrig/testpb"
	"github.com/grpcretry/grpcretry/internal/testserver"
)

// frame is a message that protobuf knows nothing of.
type frame struct {
	Data []byte
	Note string // set by the caller
}

func frameOf(t *testing.T, req *testpb.Request) *frame {
	t.Helper()
	data, err := proto.Marshal(req)
	require.NoError(t, err)
	return &frame{Data: data}
}

func (f *frame) response(t *testing.T) *testpb.Response {
	t.Helper()
	var resp testpb.Response
	require.NoError(t, proto.Unmarshal(f.Data, &resp))
	return &resp
}

// frameCodec shares the caller's bytes, merges into replies, and panics on any other type.
type frameCodec struct{}

func (frameCodec) Name() string                  { return "frame" }
func (frameCodec) String() string                { return "frame" }
func (frameCodec) Marshal(m any) ([]byte, error) { return m.(*frame).Data, nil }

func (frameCodec) Unmarshal(data []byte, m any) error {
	m.(*frame).Data = append(m.(*frame).Data, data...)
	return nil
}

func init() { encoding.RegisterCodec(frameCodec{}) }

func protoServer(script testserver.Script) *testserver.Server {
	return testserver.Start(script, grpc.ForceServerCodecV2(encoding.GetCodecV2("proto")))
}

func (r *rig) open(method string, opts ...grpc.CallOption) grpc.ClientStream {
	r.t.Helper()
	desc := &grpc.StreamDesc{ClientStreams: true, ServerStreams: method != uploadMethod}
	stream, err := r.conn.NewStream(r.t.Context(), desc, method, opts...)
	require.NoError(r.t, err)
	return stream
}

func TestAnyCodecIsReplayed(t *testing.T) {
	for name, codec := range map[string]grpc.CallOption{
		"forced":     grpc.ForceCodec(frameCodec{}),
		"by subtype": grpc.CallContentSubtype("frame"),
		"custom":     grpc.CallCustomCodec(frameCodec{}), //nolint:staticcheck // grpc still supports it.
	} {
		runInSynctest(t, name, func(t *testing.T) {
			r := dialRig(t, protoServer(steps(downAfter(2))), interceptors()...)
			stream, reused := r.open(uploadMethod, codec), frameOf(t, &testpb.Request{Id: 1})
			for _, id := range upTo(4) {
				copy(reused.Data, frameOf(t, &testpb.Request{Id: id}).Data)
				require.NoError(t, stream.SendMsg(reused))
				synctest.Wait()
			}
			require.NoError(t, stream.CloseSend())
			var reply frame
			require.NoError(t, stream.RecvMsg(&reply))
			assert.Equal(t, upTo(4), reply.response(t).GetIds())
			r.saw(2)
			assert.Equal(t, r.Attempts()[0].Metadata["content-type"], r.Attempts()[1].Metadata["content-type"])
		})
	}
	runInSynctest(t, "a prepared message", func(t *testing.T) {
		r := newRig(t, steps(downAfter(99), step{}, downAfter(99)), grpcretry.WithReplayLimit(4000))
		send := func(count int) (*testpb.Response, error) {
			stream := r.upload()
			var reused grpc.PreparedMsg
			for _, id := range upTo(count) {
				require.NoError(t, reused.Encode(stream, &testpb.Request{Id: id, Payload: make([]byte, 1000)}))
				require.NoError(t, stream.SendMsg(&reused))
			}
			return stream.CloseAndRecv()
		}
		resp, err := send(3)
		require.NoError(t, err)
		assert.Equal(t, upTo(3), resp.GetIds())
		_, err = send(4)
		assertUntouched(t, err, codes.Unavailable)
		r.saw(3)
	})
}

func TestACodecThatRulesOutReadingAheadCommits(t *testing.T) {
	runInSynctest(t, "and loses nothing", func(t *testing.T) {
		r := dialRig(t, protoServer(always(downAfter(1))), interceptors()...)
		stream := r.open(testpb.TestService_Bidi_FullMethodName, grpc.ForceCodec(frameCodec{}))
		require.NoError(t, stream.SendMsg(frameOf(t, &testpb.Request{Id: 1})))
		synctest.Wait()
		assert.Equal(t, io.EOF, stream.SendMsg(&frame{}))
		var reply frame
		require.NoError(t, stream.RecvMsg(&reply))
		assert.EqualValues(t, 1, reply.response(t).GetId())
		assertUntouched(t, stream.RecvMsg(&reply), codes.Unavailable)
		r.saw(1)
	})
}

// proxyCodec hands grpc the message's own buffer, which grpc then frees.
type proxyCodec struct{}

func (proxyCodec) Name() string                           { return "proto" }
func (proxyCodec) Marshal(m any) (mem.BufferSlice, error) { return m.(mem.BufferSlice), nil }
func (proxyCodec) Unmarshal(data mem.BufferSlice, m any) error {
	return proto.Unmarshal(data.Materialize(), m.(proto.Message))
}

func TestARequestThatGRPCFreesIsRetried(t *testing.T) {
	for _, method := range []string{unaryMethod, uploadMethod} {
		runInSynctest(t, method, func(t *testing.T) {
			r := newRig(t, steps(swallowThenFail(1), swallowThenFail(1)))
			want := &testpb.Request{Id: 1, Payload: make([]byte, 8<<10)}
			req, codec := mem.BufferSlice{mem.Copy(frameOf(t, want).Data, mem.DefaultBufferPool())}, grpc.ForceCodecV2(proxyCodec{})
			if method == unaryMethod {
				require.NoError(t, r.conn.Invoke(t.Context(), method, req, &testpb.Response{}, codec))
			} else {
				stream := r.open(method, codec)
				require.NoError(t, stream.SendMsg(req))
				require.NoError(t, stream.CloseSend())
				require.NoError(t, stream.RecvMsg(&testpb.Response{}))
			}
			r.saw(3)
			assert.True(t, proto.Equal(want, r.Attempts()[2].Requests[0]))
		})
	}
}

func TestNothingOfAFailedAttemptStaysInTheReply(t *testing.T) {
	answerThenFail := step{Handle: func(s testserver.Stream) error {
		_ = s.Send(&testpb.Response{Ids: []int64{9}})
		return down.Err
	}}
	runInSynctest(t, "at the end", func(t *testing.T) {
		r := newRig(t, always(answerThenFail))
		var unary, uploaded testpb.Response
		require.Error(t, r.conn.Invoke(t.Context(), unaryMethod, &testpb.Request{}, &unary))
		require.Error(t, r.open(uploadMethod).RecvMsg(&uploaded))
		assert.Empty(t, unary.GetIds())
		assert.Empty(t, uploaded.GetIds())
		r.saw(6)
	})
	for _, note := range []string{"", "preset"} {
		runInSynctest(t, "with a codec that merges "+note, func(t *testing.T) {
			r := dialRig(t, protoServer(steps(answerThenFail)), interceptors()...)
			reply := frame{Note: note}
			require.NoError(t, r.conn.Invoke(t.Context(), unaryMethod, &frame{}, &reply, grpc.ForceCodec(frameCodec{})))
			assert.Empty(t, reply.response(t).GetIds())
			assert.Equal(t, note, reply.Note)
			r.saw(2)
		})
	}
}

func TestARequestThatIsAlsoTheReplyIsResent(t *testing.T) {
	for name, m := range map[string]any{"generated": &testpb.Request{Id: 7}, "legacy": &legacyRequest{ID: 7}} {
		runInSynctest(t, name, func(t *testing.T) {
			r := newRig(t, steps(down))
			require.NoError(t, r.conn.Invoke(t.Context(), unaryMethod, m, m))
			r.saw(2)
			assert.Equal(t, []int64{7}, idsOf(r.Attempts()[1].Requests))
		})
	}
}

// fickleCodec fails its first Marshal, which is the one for the replay copy.
type fickleCodec struct {
	frameCodec
	marshals *int
}

func (c fickleCodec) Marshal(m any) ([]byte, error) {
	if *c.marshals++; *c.marshals == 1 {
		return nil, io.ErrShortBuffer
	}
	return c.frameCodec.Marshal(m)
}

func TestAMessageThatCannotBeCopiedCommits(t *testing.T) {
	runInSynctest(t, "but is still sent", func(t *testing.T) {
		r := dialRig(t, protoServer(steps(downAfter(1))), interceptors()...)
		stream := r.open(uploadMethod, grpc.ForceCodec(fickleCodec{marshals: new(int)}))
		require.NoError(t, stream.SendMsg(frameOf(t, &testpb.Request{Id: 1})))
		require.NoError(t, stream.CloseSend())
		assertUntouched(t, stream.RecvMsg(&frame{}), codes.Unavailable)
		r.saw(1)
		assert.Equal(t, upTo(1), idsOf(r.Attempts()[0].Requests))
	})
}
