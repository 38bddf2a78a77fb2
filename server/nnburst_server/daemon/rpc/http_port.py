"""A TCP port that serves HTTP to a limited number of connections. It has a thread of its own.

A connection is a newcomer until the application admits it. Newcomers have some room even when the
port is full, so they can be answered or told why not. There, a new one displaces the oldest.
"""

import asyncio
import json
import logging
import socket
import ssl
import threading
from collections.abc import Callable
from contextlib import suppress
from functools import partial

from aiohttp import web

from nnburst_shared.contract.errors import ResourceExhaustedError
from nnburst_shared.contract.serve_options import HostAndPort
from nnburst_shared.system import capacity, sockets

_MOST_ROOM_FOR_NEWCOMERS = 64
# Its complaints are about callers' malformed requests, which anyone could fill the log with.
_library_log = logging.Logger("aiohttp", logging.CRITICAL)


class _Connection(socket.socket):
    on_close: Callable[[], None]

    def close(self) -> None:
        self.on_close()
        super().close()


class HttpPort:
    def __init__(
        self, application: web.Application, connections: int, tls: ssl.SSLContext | None = None
    ) -> None:
        self.loop = asyncio.new_event_loop()
        self._runner = web.AppRunner(
            application,
            access_log=None,
            logger=_library_log,
            handler_cancellation=True,
            auto_decompress=False,
        )
        self._tls = tls
        self._most = connections
        self._most_admitted = connections - min(_MOST_ROOM_FOR_NEWCOMERS, connections // 4)
        self._listeners: list[socket.socket] = []
        self._newcomers: dict[web.RequestHandler, _Connection] = {}
        self._admitted: set[web.RequestHandler] = set()
        self._greetings: set[asyncio.Task[None]] = set()
        self._is_stopping = False
        self._stopped = threading.Event()

    def start(self, address: HostAndPort) -> HostAndPort:
        """Returns the address that it got, or raises OSError."""
        self.loop.run_until_complete(self._runner.setup())
        # asyncio's server only binds, since it would accept any number of connections.
        binding = self.loop.create_server(asyncio.Protocol, *address, start_serving=False)
        bound = self.loop.run_until_complete(binding)
        self._listeners = [listener.dup() for listener in bound.sockets]
        bound.close()
        for listener in self._listeners:
            listener.listen(socket.SOMAXCONN)
            self._listen(listener)
        threading.Thread(target=self.loop.run_forever, name="http", daemon=True).start()
        return address._replace(port=self._listeners[0].getsockname()[1])

    def admit(self, request: web.Request) -> None:
        """Lets the request's connection stay, or raises ResourceExhaustedError."""
        if (handler := request.protocol) not in self._admitted:
            if len(self._admitted) >= self._most_admitted or handler not in self._newcomers:
                raise ResourceExhaustedError(self._refusal)
            capacity.check_room("another connection", capacity.FOR_NEWCOMERS)
            del self._newcomers[handler]
            self._admitted.add(handler)

    def stop(self, grace: float) -> threading.Event:
        """Requests that are under way have `grace` seconds to end."""
        if not self._is_stopping:
            self._is_stopping = True
            closing = asyncio.run_coroutine_threadsafe(self._close(), self.loop)
            closing.add_done_callback(lambda _: self._stopped.set())
        self.loop.call_soon_threadsafe(self.loop.call_later, grace, self._cancel_requests)
        return self._stopped

    @property
    def _refusal(self) -> str:
        return (
            f"this port is at its limit of {self._most_admitted} connections; close idle ones, "
            "or try again later"
        )

    def _listen(self, listener: socket.socket) -> None:
        if not self._is_stopping:
            self.loop.add_reader(listener, self._accept, listener)

    def _accept(self, listener: socket.socket) -> None:
        try:
            connection = _Connection(fileno=listener.accept()[0].detach())
        except OSError:  # If descriptors have run out, the listener stays readable.
            self.loop.remove_reader(listener)
            self.loop.call_later(sockets.RETRY_ACCEPT_SECONDS, self._listen, listener)
            return
        if self._newcomers and len(self._newcomers) + len(self._admitted) >= self._most:
            self._displace(self._newcomers.pop(next(iter(self._newcomers))))
        assert self._runner.server
        self._newcomers[handler := self._runner.server()] = connection
        connection.on_close = partial(self._forget, handler)
        self._greetings.add(greeting := self.loop.create_task(self._greet(handler, connection)))
        greeting.add_done_callback(self._greetings.discard)

    async def _greet(self, handler: web.RequestHandler, connection: _Connection) -> None:
        try:
            await self.loop.connect_accepted_socket(lambda: handler, connection, ssl=self._tls)
        except OSError:  # Its TLS handshake has failed, and asyncio closes it.
            self._forget(handler)

    def _displace(self, connection: _Connection) -> None:
        """Its handler sees the connection end, and closes it."""
        if not self._tls:
            body = json.dumps({"error": self._refusal})
            head = "HTTP/1.1 503 Service Unavailable\r\nContent-Type: application/json\r\n"
            reply = f"{head}Connection: close\r\nContent-Length: {len(body)}\r\n\r\n{body}"
            with suppress(OSError):
                connection.send(reply.encode(), sockets.NO_WAIT)
        sockets.hang_up(connection)

    def _forget(self, handler: web.RequestHandler) -> None:
        self._newcomers.pop(handler, None)
        self._admitted.discard(handler)

    async def _close(self) -> None:
        for listener in self._listeners:
            self.loop.remove_reader(listener)
            listener.close()
        await self._runner.cleanup()

    def _cancel_requests(self) -> None:
        for task in asyncio.all_tasks():
            task.cancel()
