"""gRPC's standard health service."""

from collections.abc import Iterator
from typing import Any

import grpc
from grpc_health.v1 import health_pb2 as pb

from ...driver import Driver
from .service import DESCRIPTOR as INFERENCE
from .service import InferenceService

DESCRIPTOR: Any = pb.DESCRIPTOR.services_by_name["Health"]
_WATCH_SECONDS = 0.2
_Response = pb.HealthCheckResponse


class HealthService:
    """Knows the daemon (""), the inference service (all its models), and each model by name."""

    def __init__(self, driver: Driver, inference: InferenceService) -> None:
        self._driver = driver
        self._inference = inference

    def Check(self, request: pb.HealthCheckRequest, context: grpc.ServicerContext) -> _Response:
        if (response := self._state(request.service)).status == _Response.SERVICE_UNKNOWN:
            context.abort(grpc.StatusCode.NOT_FOUND, "there is no such service or model")
        return response

    def Watch(
        self, request: pb.HealthCheckRequest, context: grpc.ServicerContext
    ) -> Iterator[_Response]:
        """The stream ends when the driver stops, so that the driver need not wait for it."""
        yield (last := self._state(request.service))
        is_stopping = False
        while context.is_active() and not is_stopping:
            is_stopping = self._driver.stop_requested.wait(_WATCH_SECONDS)
            if (response := self._state(request.service)) != last:
                yield (last := response)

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
