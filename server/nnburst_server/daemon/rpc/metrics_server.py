"""The port that Prometheus scrapes."""

from http import HTTPStatus

from aiohttp import web
from prometheus_client import make_wsgi_app

from nnburst_shared.contract.errors import InvalidArgumentError, ResourceExhaustedError, os_errors
from nnburst_shared.contract.serve_options import HostAndPort

from ..driver import Driver
from ..monitoring.metrics import registry_of
from . import lanes
from .http_port import HttpPort

_CONNECTIONS = 32
_SCRAPES_AT_ONCE = 2


class MetricsServer:
    def __init__(self, driver: Driver, threads: lanes.Threads) -> None:
        self._exposition = make_wsgi_app(registry_of(driver))
        self._lane = lanes.Lane(threads, "scrapes", _SCRAPES_AT_ONCE)
        application = web.Application()
        application.add_routes([web.route("*", "/{path:.*}", self._scrape)])
        self._port = HttpPort(application, _CONNECTIONS)

    def start(self, address: HostAndPort) -> HostAndPort:
        """Returns the address that it got."""
        with os_errors(f"cannot serve metrics on {address}", InvalidArgumentError):
            return self._port.start(address)

    async def _scrape(self, request: web.Request) -> web.Response:
        try:
            self._port.admit(request)
            response = await self._port.loop.run_in_executor(self._lane, self._expose, request)
        except ResourceExhaustedError as error:
            response = web.json_response(
                {"error": str(error)}, status=HTTPStatus.SERVICE_UNAVAILABLE
            )
        response.force_close()  # Scrapes are rare, and the port has few connections.
        return response

    def _expose(self, request: web.Request) -> web.Response:
        """prometheus_client chooses the format, the compression and the metrics."""
        if error := lanes.refusal():
            raise error
        response = web.Response()

        def start_response(status: str, headers: list[tuple[str, str]]) -> None:
            response.set_status(int(status[:3]))
            response.headers.update(header for header in headers if header[0])

        environment = {
            "REQUEST_METHOD": request.method,
            "PATH_INFO": request.path,
            "QUERY_STRING": request.rel_url.raw_query_string,
            "HTTP_ACCEPT": request.headers.get("Accept"),
            "HTTP_ACCEPT_ENCODING": request.headers.get("Accept-Encoding"),
        }
        response.body = b"".join(self._exposition(environment, start_response))
        return response
