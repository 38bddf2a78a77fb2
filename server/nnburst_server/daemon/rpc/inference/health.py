"""gRPC's standard health service."""

import queue
from collections.abc import Iterator
from functools import cache
from typing import Any

import grpc
from grpc_health.v1 import health_pb2 as pb

from ...driver import Driver
from .service import DESCRIPTOR as INFERENCE
from .service import InferenceService

DESCRIPTOR: Any = pb.DESCRIPTOR.services_by_name["Health"]
_Response = pb.HealthCheckResponse


class HealthService:
    """Knows the daemon (""), the inference service (all its models), and each model by name."""

    def __init__(self, driver: Driver, inference: InferenceService) -> None:
        self._driver = driver
        self._inference = inference
        self._watchers: dict[queue.SimpleQueue[None], tuple[str, _Response]] = {}

    def Check(self, request: pb.HealthCheckRequest, context: grpc.ServicerContext) -> _Response:
        if (response := self._state(request.service)).status == _Response.SERVICE_UNKNOWN:
            context.abort(grpc.StatusCode.NOT_FOUND, "there is no such service or model")
        return response

    def Watch(
        self, request: pb.HealthCheckRequest, context: grpc.ServicerContext
    ) -> Iterator[_Response]:
        """The stream ends when the driver stops, so that the driver need not wait for it."""
        yield (last := self._state(request.service))
        self._watchers[bell := queue.SimpleQueue[None]()] = request.service, last
        try:
            is_stopping = not context.add_callback(lambda: bell.put(None))
            while context.is_active() and not is_stopping:
                if not self._driver.stop_requested.is_set():
                    bell.get()
                is_stopping = self._driver.stop_requested.is_set()
                if (response := self._state(request.service)) != last:
                    self._watchers[bell] = request.service, response
                    yield (last := response)
        finally:
            del self._watchers[bell]

    def wake_watchers(self) -> None:
        """Wakes those that have news. If each woke to look, a thousand would keep the GIL busy."""
        if not self._watchers:
            return
        state_of, is_stopping = cache(self._state), self._driver.stop_requested.is_set()
        for bell, (name, last) in self._watchers.copy().items():
            if bell.empty() and (is_stopping or state_of(name) != last):
                bell.put(None)

    def _state(self, name: str) -> _Response:
        if not name:
            is_ready = not self._driver.stop_requested.is_set()
        elif name == INFERENCE.full_name:
            is_ready = self._inference.is_ready()
        elif self._inference.is_served(name):
            is_ready = self._inference.is_ready(name)
        else:
            return _Response(status=_Response.SERVICE_UNKNOWN)
        return _Response(status=_Response.SERVING if is_ready else _Response.NOT_SERVING)
