"""Unary gRPC calls over one HTTP/2 connection.

The client does not use grpcio for this. Its threads cannot survive fork() during a call, and its
waits stall green threads. This connection has no thread, and waits like any other socket.
"""

import functools
import socket
import struct
import time
from typing import Any, NamedTuple
from urllib.parse import unquote

import hpack
from hyperframe import frame as http2

from nnburst_shared.system import forking, sockets
from nnburst_shared.system.finalizers import Finalizer

_PREFACE = b"PRI * HTTP/2.0\r\n\r\nSM\r\n\r\n"
_FRAME_HEADER_BYTES = 9
_FRAME_BYTES = 16384
_FIRST_WINDOW = 65535
_LARGEST_WINDOW = 2**31 - 1
_MESSAGE_PREFIX = struct.Struct(">?I")  # is compressed, length
# The server hangs up on a ping that goes unanswered for a minute, and an idle client answers none.
_LONGEST_IDLE_SECONDS = 10.0


class TurnedAwayError(ConnectionResetError):
    """The server hung up before it had said anything, so it has not seen the call."""


class GrpcReply(NamedTuple):
    code: int
    details: str
    message: bytes


class GrpcConnection:
    """Carries one call at a time. After any exception it must be closed, which cancels the call."""

    def __init__(self, path: str, deadline: int | None) -> None:
        with sockets.connecting(path, deadline, socket.SOCK_STREAM) as self._socket:
            self.close = Finalizer(self, self._socket.close, in_children=True)
        forking.watch(self)
        self._decoder = hpack.Decoder()
        self._stream = -1
        self._window = self._stream_window = self._first_stream_window = _FIRST_WINDOW
        self._bytes_received = 0
        self._usable_until = 0.0
        self._incoming = bytearray()
        self._outgoing = bytearray(_PREFACE)
        settings = {http2.SettingsFrame.INITIAL_WINDOW_SIZE: _LARGEST_WINDOW}
        self._queue(http2.SettingsFrame(settings=settings))
        self._queue(http2.WindowUpdateFrame(0, _LARGEST_WINDOW - _FIRST_WINDOW))

    @property
    def is_reusable(self) -> bool:
        """A connection is replaced long before it runs out of window or of stream numbers."""
        is_worn = self._bytes_received > _LARGEST_WINDOW // 2
        return self.close.is_pending and not is_worn and time.monotonic() < self._usable_until

    def call(self, method: str, message: bytes, deadline: int | None) -> GrpcReply:
        """`method` is "/package.Service/method". Raises OSError if the server goes."""
        self._stream += 2
        self._stream_window = self._first_stream_window
        self._queue(http2.HeadersFrame(self._stream, _headers(method), flags=["END_HEADERS"]))
        unsent = _MESSAGE_PREFIX.pack(False, len(message)) + message
        body, block, headers = bytearray(), b"", dict[Any, Any]()
        while "grpc-status" not in headers:
            unsent = self._queue_data(unsent)
            match frame := self._next_frame(deadline):
                case http2.DataFrame():
                    body += frame.data
                case http2.HeadersFrame() | http2.ContinuationFrame():
                    block += frame.data
                    if "END_HEADERS" in frame.flags:
                        headers, block = {h[0]: h[1] for h in self._decoder.decode(block)}, b""
                case http2.RstStreamFrame() if frame.stream_id == self._stream:
                    raise ConnectionResetError("it refused or dropped the call")
                case _:
                    self._obey(frame)
        self._flush(deadline)
        self._usable_until = 0.0 if unsent else time.monotonic() + _LONGEST_IDLE_SECONDS
        details = unquote(headers.get("grpc-message", ""))
        return GrpcReply(int(headers["grpc-status"]), details, bytes(body[_MESSAGE_PREFIX.size :]))

    def hang_up(self) -> None:
        """Ends a call that another thread is waiting for."""
        sockets.hang_up(self._socket)

    def _after_fork(self) -> None:
        self.close()

    def _obey(self, frame: http2.Frame) -> None:
        """GOAWAY needs nothing: the server finishes this call, and refuses the next."""
        match frame:
            case http2.PingFrame() if "ACK" not in frame.flags:
                self._queue(http2.PingFrame(0, frame.opaque_data, flags=["ACK"]))
            case http2.SettingsFrame() if "ACK" not in frame.flags:
                size = frame.settings.get(frame.INITIAL_WINDOW_SIZE, self._first_stream_window)
                self._stream_window += size - self._first_stream_window
                self._first_stream_window = size
                self._queue(http2.SettingsFrame(flags=["ACK"]))
            case http2.WindowUpdateFrame(stream_id=0):
                self._window += frame.window_increment
            case http2.WindowUpdateFrame() if frame.stream_id == self._stream:
                self._stream_window += frame.window_increment

    def _queue(self, frame: http2.Frame) -> None:
        self._outgoing += frame.serialize()

    def _queue_data(self, data: bytes) -> bytes:
        """Queues as much as flow control allows, and returns the rest."""
        while (size := min(len(data), self._window, self._stream_window, _FRAME_BYTES)) > 0:
            flags = ["END_STREAM"] if size == len(data) else []
            self._queue(http2.DataFrame(self._stream, data[:size], flags=flags))
            self._window -= size
            self._stream_window -= size
            data = data[size:]
        return data

    def _flush(self, deadline: int | None) -> None:
        while self._outgoing:
            try:
                del self._outgoing[: self._socket.send(self._outgoing, sockets.NO_WAIT)]
            except BlockingIOError:
                sockets.wait_until_ready(self._socket, deadline, writable=True)
            except ConnectionError:
                self._outgoing.clear()  # The reply may have come before the server hung up.

    def _next_frame(self, deadline: int | None) -> http2.Frame:
        frame, length = http2.Frame.parse_frame_header(self._read(_FRAME_HEADER_BYTES, deadline))
        frame.parse_body(self._read(length, deadline))
        return frame

    def _read(self, size: int, deadline: int | None) -> memoryview:
        while len(self._incoming) < size:
            self._flush(deadline)
            sockets.wait_until_ready(self._socket, deadline)
            if (received := sockets.receive(self._socket, 1 << 16)) == b"":
                kind = ConnectionResetError if self._bytes_received else TurnedAwayError
                raise kind("it hung up")
            self._incoming += received or b""
        data = self._incoming[:size]
        del self._incoming[:size]
        self._bytes_received += size
        return memoryview(data)


@functools.cache
def _headers(method: str) -> bytes:
    """They are marked as never indexed, so one encoding serves every connection."""
    fields = {
        ":method": "POST",
        ":scheme": "http",
        ":path": method,
        ":authority": "localhost",
        "content-type": "application/grpc",
        "te": "trailers",
        "user-agent": "nnburst",
    }
    return hpack.Encoder().encode([(*field, True) for field in fields.items()], huffman=False)
