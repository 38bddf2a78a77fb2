"""The Open Inference Protocol's REST form. It has an event loop, in a thread of its own."""

import asyncio
import logging
import threading
from collections.abc import Callable
from concurrent.futures import ThreadPoolExecutor
from contextlib import AbstractContextManager
from functools import partial
from http import HTTPStatus
from typing import Any, TypeVar

from aiohttp import web
from aiohttp.typedefs import Handler
from grpc import StatusCode

from nnburst_shared.contract import limits
from nnburst_shared.contract.errors import ErrorStatus, InvalidArgumentError, past_limit
from nnburst_shared.contract.serve_options import HostAndPort

from ..network import REMOTE_CALLS, TOKEN_ADVICE, Guard, bears_token, cannot_listen
from . import open_inference_pb2 as pb
from . import rest_messages
from .requesters import PendingRequest, Requester
from .rest_messages import plain
from .service import InferenceService

_JSON_LENGTH = "Inference-Header-Content-Length"
_MODEL_PATHS = "/v2/models/{name:[^/]+}", "/v2/models/{name:[^/]+}/versions/{version}"
_STATUSES = {
    StatusCode.INVALID_ARGUMENT: HTTPStatus.BAD_REQUEST,
    StatusCode.NOT_FOUND: HTTPStatus.NOT_FOUND,
    StatusCode.DEADLINE_EXCEEDED: HTTPStatus.GATEWAY_TIMEOUT,
    StatusCode.RESOURCE_EXHAUSTED: HTTPStatus.SERVICE_UNAVAILABLE,
    StatusCode.UNAVAILABLE: HTTPStatus.SERVICE_UNAVAILABLE,
}
_Result = TypeVar("_Result")
# Its complaints are about callers' malformed requests, which anyone could fill the log with.
_library_log = logging.Logger("aiohttp", logging.CRITICAL)


class HttpServer:
    def __init__(
        self,
        service: InferenceService,
        guard: Guard,
        counting: Callable[[], AbstractContextManager[None]],
    ) -> None:
        """A driver that stops waits for the requests that are inside `counting`."""
        self._service = service
        self._guard = guard
        self._counting = counting
        self._threads = ThreadPoolExecutor(REMOTE_CALLS, "http")
        self._loop = asyncio.new_event_loop()
        self._is_stopping = False
        self._stopped = threading.Event()
        application = web.Application(
            middlewares=[self._guarded], client_max_size=limits.INLINE_TENSOR_BYTES
        )
        application.add_routes(self._routes())
        self._runner = web.AppRunner(
            application, access_log=None, logger=_library_log, handler_cancellation=True
        )

    def start(self, address: HostAndPort) -> HostAndPort:
        """Returns the address that it got."""
        self._loop.run_until_complete(self._runner.setup())
        site = web.TCPSite(self._runner, *address, ssl_context=self._guard.tls, backlog=1024)
        try:
            self._loop.run_until_complete(site.start())
        except OSError:
            raise cannot_listen(address) from None
        threading.Thread(target=self._loop.run_forever, name="http", daemon=True).start()
        return address._replace(port=self._runner.addresses[0][1])

    def stop(self, grace: float) -> threading.Event:
        """Requests that are under way have `grace` seconds to end."""
        if not self._is_stopping:
            self._is_stopping = True
            cleanup = asyncio.run_coroutine_threadsafe(self._runner.cleanup(), self._loop)
            cleanup.add_done_callback(lambda _: self._stopped.set())
        self._loop.call_soon_threadsafe(self._loop.call_later, grace, self._cancel_requests)
        return self._stopped

    def _cancel_requests(self) -> None:
        for task in asyncio.all_tasks():
            task.cancel()

    def _routes(self) -> list[web.RouteDef]:
        of_server = [
            web.get("/v2", self._server_metadata),
            web.get("/v2/health/live", self._live),
            web.get("/v2/health/ready", self._ready),
            web.get("/v2/models/stats", self._statistics),
            web.post("/v2/repository/index", self._index),
        ]
        return of_server + [
            route
            for path in _MODEL_PATHS
            for route in (
                web.get(path, self._metadata),
                web.get(f"{path}/ready", self._model_ready),
                web.get(f"{path}/config", self._config),
                web.get(f"{path}/stats", self._statistics),
                web.post(f"{path}/infer", self._infer),
            )
        ]

    @web.middleware
    async def _guarded(self, request: web.Request, handler: Handler) -> web.StreamResponse:
        """Checks a request by its headers, before its body is read, and words its failure."""
        token, size = self._guard.token, request.content_length or 0
        if token and not bears_token(request.headers.get("Authorization"), token):
            refusal = _error(HTTPStatus.UNAUTHORIZED, TOKEN_ADVICE)
            refusal.headers["WWW-Authenticate"] = "Bearer"
            return refusal
        try:
            if size > limits.INLINE_TENSOR_BYTES:
                raise past_limit("bytes in a request", size, limits.INLINE_TENSOR_BYTES)
            with self._counting():
                response = await handler(request)
                await response.prepare(request)
                await response.write_eof()
                return response
        except web.HTTPException as refused:
            return _error(
                refused.status, f"{refused.reason}: {request.method} {request.path[:200]}"
            )
        except web.RequestPayloadError as error:
            return _error(HTTPStatus.BAD_REQUEST, f"the body cannot be read: {error}")
        except ConnectionError:
            raise
        except Exception as exception:
            code, text = self._service.failure(exception)
            if getattr(exception, "status", None) == ErrorStatus.RESOURCE_EXHAUSTED_PERSISTENT:
                return _error(HTTPStatus.REQUEST_ENTITY_TOO_LARGE, text)
            return _error(_STATUSES.get(code, HTTPStatus.INTERNAL_SERVER_ERROR), text)

    async def _in_thread(self, work: Callable[[Requester], _Result]) -> _Result:
        """If the caller hangs up, its execution is cancelled."""
        pending = PendingRequest()
        try:
            return await self._loop.run_in_executor(self._threads, work, pending)
        finally:
            pending.end()

    async def _server_metadata(self, request: web.Request) -> web.Response:
        return web.json_response(plain(self._service.ServerMetadata(None, PendingRequest())))

    async def _live(self, request: web.Request) -> web.Response:
        return web.json_response({"live": True})

    async def _ready(self, request: web.Request) -> web.Response:
        return _readiness({"ready": self._service.is_ready()})

    async def _model_ready(self, request: web.Request) -> web.Response:
        name = request.match_info["name"]
        self._service.check_served(name, request.match_info.get("version", ""))
        return _readiness({"name": name, "ready": self._service.is_ready(name)})

    async def _metadata(self, request: web.Request) -> web.Response:
        asked = pb.ModelMetadataRequest(**request.match_info)
        return web.json_response(
            plain(await self._in_thread(partial(self._service.ModelMetadata, asked)))
        )

    async def _config(self, request: web.Request) -> web.Response:
        asked = pb.ModelConfigRequest(**request.match_info)
        found = await self._in_thread(partial(self._service.ModelConfig, asked))
        return web.json_response(plain(found.config))

    async def _statistics(self, request: web.Request) -> web.Response:
        asked = pb.ModelStatisticsRequest(**request.match_info)
        found = await self._in_thread(partial(self._service.ModelStatistics, asked))
        return web.json_response(plain(found))

    async def _index(self, request: web.Request) -> web.Response:
        given = rest_messages.parse_json(await request.read() or b"{}")
        asked = pb.RepositoryIndexRequest(
            ready=isinstance(given, dict) and given.get("ready") is True
        )
        found = await self._in_thread(partial(self._service.RepositoryIndex, asked))
        return web.json_response(plain(found)["models"])

    async def _infer(self, request: web.Request) -> web.Response:
        name, version = request.match_info["name"], request.match_info.get("version", "")
        self._service.check_served(name, version)
        stated = request.headers.get(_JSON_LENGTH)
        if stated is None:
            rest_messages.check_json_size(request.content_length or 0)
        body = await request.read()
        if stated is not None and not (stated.isdecimal() and int(stated[:20]) <= len(body)):
            raise InvalidArgumentError(
                f"{_JSON_LENGTH} must be 0 to {len(body)}, not {stated!r:.40}"
            )
        json_length = len(body) if stated is None else int(stated[:20])

        def infer(requester: Requester) -> tuple[bytes, list[bytes]]:
            if json_length or stated is None:
                call = rest_messages.decode_request(body, json_length)
            else:
                interface = self._service.interface(name, version, None, requester)
                call = rest_messages.decode_raw_request(body, interface)
            call.model_name, call.model_version = name, version
            return rest_messages.encode_response(call, self._service.ModelInfer(call, requester))

        text, binary = await self._in_thread(infer)
        if not binary:
            return web.Response(body=text, content_type="application/json")
        return web.Response(body=b"".join((text, *binary)), headers={_JSON_LENGTH: str(len(text))})


def _readiness(fields: dict[str, Any]) -> web.Response:
    status = HTTPStatus.OK if fields["ready"] else HTTPStatus.SERVICE_UNAVAILABLE
    return web.json_response(fields, status=status)


def _error(status: int, text: str) -> web.Response:
    return web.json_response({"error": text}, status=status)
