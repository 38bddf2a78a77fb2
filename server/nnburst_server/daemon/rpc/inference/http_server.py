"""The Open Inference Protocol's REST form."""

import asyncio
import io
from collections.abc import Callable
from contextlib import AbstractContextManager
from functools import partial
from http import HTTPStatus
from typing import Any, TypeVar

from aiohttp import web
from aiohttp.typedefs import Handler
from grpc import StatusCode

from nnburst_shared.contract import limits
from nnburst_shared.contract.errors import ErrorStatus, InvalidArgumentError, ResourceExhaustedError

from .. import bodies, lanes
from ..http_port import HttpPort
from ..network import TOKEN_ADVICE, Guard, bears_token
from ..shares import Share
from . import open_inference_pb2 as pb
from . import rest_messages
from .json_process import JsonCodec
from .messages import parameter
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
_JSON = bodies.Limit("bytes of JSON (binary data may be larger)", limits.JSON_BYTES)
_INDEX = bodies.Limit("bytes in a request for the index", bodies.SMALL_BYTES)
_STALL_SECONDS = 30
_WRITE_BYTES = 1 << 20
_Result = TypeVar("_Result")


class HttpServer:
    def __init__(
        self,
        service: InferenceService,
        guard: Guard,
        counting: Callable[[], AbstractContextManager[None]],
        threads: lanes.Threads,
        share: Share,
    ) -> None:
        """A driver that stops waits for the requests that are inside `counting`."""
        self._service = service
        self._guard = guard
        self._counting = counting
        self._lane = lanes.Lane(threads, "requests", share.calls)
        self._codec = JsonCodec()
        self._received = bodies.Budget()
        self._inflated = share.inflated
        self._health_checks = self._live, self._ready, self._model_ready
        application = web.Application(middlewares=[self._guarded])
        application.add_routes(self._routes())
        self.port = HttpPort(application, share.connections, guard.tls)

    def _routes(self) -> list[web.RouteDef]:
        of_server = [
            web.get("/v2", self._server_metadata),
            web.get("/v2/health/live", self._live),
            web.get("/v2/health/ready", self._ready),
            web.get("/v2/models/stats", self._all_statistics),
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
        """Checks a request by its headers, before its body is read."""
        token = self._guard.token
        if token and not bears_token(request.headers.get("Authorization"), token):
            refusal = _error(HTTPStatus.UNAUTHORIZED, TOKEN_ADVICE)
            refusal.headers["WWW-Authenticate"] = "Bearer"
            return refusal
        try:
            self.port.admit(request)
        except ResourceExhaustedError as error:
            response: web.StreamResponse = _error(HTTPStatus.SERVICE_UNAVAILABLE, str(error))
            if request.match_info.handler in self._health_checks:
                response = await self._respond(request, handler)
            response.force_close()
            return response
        with self._counting():
            try:
                response = await self._respond(request, handler)
            finally:
                self._received.release(request.protocol)
            await response.prepare(request)
            await response.write_eof()
            return response

    async def _respond(self, request: web.Request, handler: Handler) -> web.StreamResponse:
        """Words a request's failure."""
        try:
            return await handler(request)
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
        pending, loop = PendingRequest(), self.port.loop
        done: asyncio.Future[None] = loop.create_future()
        outcome: list[_Result | Exception] = []

        def run() -> None:  # run_in_executor would add a twentieth to a small call.
            try:
                if pending.is_active():
                    outcome.append(lanes.refusal() or work(pending))
            except Exception as exception:
                outcome.append(exception)
            if not pending.is_active():
                outcome.clear()  # Nobody will take it, and an exception would make a cycle.
            self._inflated.release(pending)
            loop.call_soon_threadsafe(_finish, done)

        try:
            self._lane.start(run)
            await done
        finally:
            pending.end()
        if isinstance(result := outcome.pop(), Exception):
            try:
                raise result
            finally:
                del result  # Or the traceback would make a cycle, which keeps the body in memory.
        return result

    async def _receive(self, request: web.Request, limit: bodies.Limit) -> bytes:
        """The body as it was sent. A large one is held against the budget of `request.protocol`."""
        limit.check(request.content_length or 0)
        body, read = io.BytesIO(), request.content.readany
        while body.tell() <= bodies.SMALL_BYTES:
            if not body.write(await read()):
                return body.getvalue()
        taken = 0
        while (size := body.tell()) > taken:
            limit.check(size)
            while room := self._received.take(request.protocol, size - taken):
                await asyncio.wrap_future(room)
            taken = size
            try:
                async with asyncio.timeout(_STALL_SECONDS):  # Others may wait for its part.
                    body.write(await read())
            except TimeoutError:
                raise web.HTTPRequestTimeout from None
        return body.getvalue()

    def _decoder(
        self, request: web.Request, limit: bodies.Limit
    ) -> Callable[[bytes, Requester], bytes]:
        """What undoes the body's Content-Encoding. It must run in a thread."""
        encoding = request.headers.get("Content-Encoding", "").lower()
        if encoding in ("gzip", "x-gzip", "deflate"):
            return lambda body, caller: bodies.inflate(
                body, limit, self._inflated, caller, caller.is_active
            )
        if encoding not in ("", "identity"):
            raise InvalidArgumentError(
                f"Content-Encoding must be gzip or deflate, not {encoding!r:.40}"
            )
        return lambda body, caller: body

    async def _server_metadata(self, request: web.Request) -> web.Response:
        return web.json_response(plain(self._service.ServerMetadata(None, PendingRequest())))

    async def _live(self, request: web.Request) -> web.Response:
        return web.json_response({"live": True})

    async def _ready(self, request: web.Request) -> web.Response:
        return _readiness({"ready": self._service.is_ready()})

    async def _model_ready(self, request: web.Request) -> web.Response:
        name = request.match_info["name"]
        self._service.entry(name, request.match_info.get("version", ""))  # Raises if there is none.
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

    async def _all_statistics(self, request: web.Request) -> web.Response:
        """The protocol gives this path to the metadata of a model named "stats" too."""
        asked = pb.ModelStatisticsRequest()
        fields = plain(await self._in_thread(partial(self._service.ModelStatistics, asked)))
        if self._service.is_served("stats"):
            describe = partial(self._service.ModelMetadata, pb.ModelMetadataRequest(name="stats"))
            fields |= plain(await self._in_thread(describe))
        return web.json_response(fields)

    async def _index(self, request: web.Request) -> web.Response:
        decode, sent = self._decoder(request, _INDEX), await self._receive(request, _INDEX)

        def index(requester: Requester) -> pb.RepositoryIndexResponse:
            given = rest_messages.parse_json(decode(sent, requester) or b"{}")
            only_ready = isinstance(given, dict) and given.get("ready") is True
            return self._service.RepositoryIndex(
                pb.RepositoryIndexRequest(ready=only_ready), requester
            )

        return web.json_response(plain(await self._in_thread(index))["models"])

    async def _infer(self, request: web.Request) -> web.StreamResponse:
        name, version = request.match_info["name"], request.match_info.get("version", "")
        self._service.entry(name, version)  # Refuses an unknown name before the body is read.
        stated = _json_length(request)
        limit = _JSON if stated is None else bodies.REQUEST
        decode, sent = self._decoder(request, limit), await self._receive(request, limit)

        def infer(requester: Requester) -> tuple[bytes, list[bytes]]:
            body = decode(sent, requester)
            if stated == 0:
                interface = self._service.interface(name, version, None, requester)
                call = rest_messages.decode_raw_request(body, interface)
            elif (json_length := stated or len(body)) > len(body):
                raise InvalidArgumentError(f"{_JSON_LENGTH} must be 0 to {len(body)}, not {stated}")
            else:
                call = self._codec.decode_request(body, json_length, requester)
            call.model_name, call.model_version = name, version
            prefers_binary = bool(parameter(call.parameters, "binary_data_output", bool))
            answer = self._service.ModelInfer(call, requester)
            return self._codec.encode_response(answer, prefers_binary, requester)

        text, binary = await self._in_thread(infer)
        self._received.release(request.protocol)  # Now, since a caller may read the reply slowly.
        return await _answer(request, text, binary)


def _finish(future: asyncio.Future[None]) -> None:
    if not future.cancelled():
        future.set_result(None)


def _json_length(request: web.Request) -> int | None:
    """What the binary extension's header states."""
    if (stated := request.headers.get(_JSON_LENGTH)) is None:
        return None
    if not stated.isdecimal():
        raise InvalidArgumentError(f"{_JSON_LENGTH} must be a number of bytes, not {stated!r:.40}")
    _JSON.check(length := int(stated[:20]))
    return length


async def _answer(request: web.Request, text: bytes, binary: list[bytes]) -> web.StreamResponse:
    headers = {"Content-Type": "application/octet-stream" if binary else "application/json"}
    if binary:
        headers[_JSON_LENGTH] = str(len(text))
    if (size := len(text) + sum(map(len, binary))) <= _WRITE_BYTES:
        return web.Response(body=b"".join((text, *binary)), headers=headers)
    # In pieces, since the event loop would stop to copy all that the socket does not take at once.
    response = web.StreamResponse(headers=headers)
    response.content_length = size
    await response.prepare(request)
    for part in text, *binary:
        for start in range(0, len(part), _WRITE_BYTES):
            await response.write(memoryview(part)[start : start + _WRITE_BYTES])
    return response


def _readiness(fields: dict[str, Any]) -> web.Response:
    status = HTTPStatus.OK if fields["ready"] else HTTPStatus.SERVICE_UNAVAILABLE
    return web.json_response(fields, status=status)


def _error(status: int, text: str) -> web.Response:
    return web.json_response({"error": text}, status=status)
