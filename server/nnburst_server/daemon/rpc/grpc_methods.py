"""How a gRPC call gets a thread, and how its messages are read."""

from collections.abc import Callable, Generator, Iterator
from typing import Any

import grpc
from google.protobuf.message import DecodeError
from google.protobuf.message_factory import GetMessageClass

from nnburst_shared.contract.errors import Error, InvalidArgumentError

from . import bodies, lanes
from .shares import Share

Method = Callable[[Any, grpc.ServicerContext], Any]

_VITAL = {
    *("ServerLive", "ServerReady", "ModelReady", "ServerMetadata", "Check"),
    *("renewSession", "stop", "signal"),
}
_OPERATING = {"openSession", "closeSession", "getDriverStatus", "getBuilding", "release", "cancel"}


class Methods:
    """Makes the handlers of one server."""

    def __init__(self, threads: lanes.Threads, share: Share) -> None:
        self._share = share
        self._streams = lanes.Lane(threads, "open streams", share.streams, are_streams=True)
        self._watches = lanes.Lane(
            threads, "health and reflection streams", share.watches, are_streams=True
        )
        self._vital = lanes.Lane(threads, "health checks", share.calls, is_vital=True)
        self._inferences, self._operating, self._others = (
            lanes.Lane(threads, what, share.calls)
            for what in ("calls of ModelInfer", "calls about sessions", "calls")
        )

    def handler(
        self, method: Any, behaviour: Method, limit: bodies.Limit
    ) -> "grpc.RpcMethodHandler[Any, Any]":
        """`method` is a descriptor.

        gRPC is told that every request is a stream, which is the same on the wire. So it reads
        nothing of a call that is refused.
        """
        request_type = GetMessageClass(method.input_type)
        has_many = method.client_streaming

        def handle(received: Iterator[bytes], context: grpc.ServicerContext) -> Any:
            if error := lanes.refusal():
                context.abort(grpc.StatusCode.RESOURCE_EXHAUSTED, str(error))
            requests = self._read(received, request_type, limit, context)
            if has_many:
                return behaviour(requests, context)
            try:
                if (request := next(requests, None)) is None:
                    context.abort(grpc.StatusCode.UNIMPLEMENTED, f"{method.name} needs a message")
                return behaviour(request, context)
            finally:
                requests.close()

        handle.experimental_thread_pool = self._lane_of(method)  # type: ignore[attr-defined]
        kind: Any = grpc.stream_unary_rpc_method_handler
        if method.server_streaming:
            kind = grpc.stream_stream_rpc_method_handler
        serialise = GetMessageClass(method.output_type).SerializeToString
        found: grpc.RpcMethodHandler[Any, Any] = kind(handle, None, serialise)
        return found

    def _lane_of(self, method: Any) -> lanes.Lane:
        if method.server_streaming:
            return self._streams if method.name == "ModelStreamInfer" else self._watches
        if method.name == "ModelInfer":
            return self._inferences
        if method.name in _VITAL:
            return self._vital
        return self._operating if method.name in _OPERATING else self._others

    def _read(
        self,
        received: Iterator[bytes],
        kind: Any,
        limit: bodies.Limit,
        context: grpc.ServicerContext,
    ) -> Generator[Any]:
        budget = self._share.inflated
        for data in received:
            try:
                try:
                    if bodies.is_compressed(data):
                        data = bodies.inflate(data, limit, budget, context, context.is_active)
                    limit.check(len(data))
                    request = kind.FromString(data)
                except (DecodeError, InvalidArgumentError):
                    context.abort(grpc.StatusCode.INTERNAL, f"the message is no {kind.__name__}")
                except Error as error:
                    context.abort(grpc.StatusCode.RESOURCE_EXHAUSTED, str(error))
                del data
                yield request
            finally:
                budget.release(context)
