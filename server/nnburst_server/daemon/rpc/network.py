"""Who may reach the daemon over TCP."""

import argparse
import hmac
import ipaddress
import socket
import ssl
from collections.abc import Callable
from pathlib import Path
from typing import Any, NamedTuple

import grpc

from nnburst_shared.contract.errors import DeviceUnavailableError, InvalidArgumentError, os_errors
from nnburst_shared.contract.serve_options import HostAndPort

TOKEN_ADVICE = "send the header authorization: Bearer TOKEN"


class Guard(NamedTuple):
    """What `--listen` and `--http` ask of a caller."""

    grpc_credentials: grpc.ServerCredentials | None = None
    tls: ssl.SSLContext | None = None
    token: str = ""


def read_guard(arguments: argparse.Namespace) -> Guard:
    certificate, key, token_file = arguments.tls_cert, arguments.tls_key, arguments.token_file
    addresses = [address for address in (arguments.listen, arguments.http) if address]
    if not addresses and (certificate or key or token_file or arguments.insecure):
        raise InvalidArgumentError(
            "TLS, a token and --insecure are for --listen or --http; add one of them"
        )
    if bool(certificate) != bool(key):
        raise InvalidArgumentError("--tls-cert and --tls-key go together")
    for address in addresses:
        if (
            not (certificate and token_file)
            and not arguments.insecure
            and not _is_loopback(address)
        ):
            raise InvalidArgumentError(
                f"other hosts can reach {address}; give --tls-cert, --tls-key and --token-file, "
                "or waive them with --insecure"
            )
    guard = _read_credentials(certificate, key) if certificate else Guard()
    return guard._replace(token=_read_token(token_file) if token_file else "")


def bears_token(header: object, token: str) -> bool:
    return hmac.compare_digest(str(header).encode(errors="replace"), f"Bearer {token}".encode())


def cannot_listen(address: HostAndPort) -> DeviceUnavailableError:
    return DeviceUnavailableError(
        f"cannot listen on {address}: the port is in use, or the host is not this machine"
    )


class TokenCheck(grpc.ServerInterceptor):
    """Refuses a call by its headers, before its message is read."""

    def __init__(self, token: str) -> None:
        self._token = token

    def intercept_service(
        self, continuation: Callable[..., Any], details: grpc.HandlerCallDetails
    ) -> Any:
        if bears_token(dict(details.invocation_metadata).get("authorization"), self._token):
            return continuation(details)
        return grpc.stream_stream_rpc_method_handler(_refuse)


def _refuse(requests: object, context: grpc.ServicerContext) -> Any:
    context.abort(grpc.StatusCode.UNAUTHENTICATED, TOKEN_ADVICE)


def _is_loopback(address: HostAndPort) -> bool:
    with os_errors(f"cannot listen on {address}", InvalidArgumentError):
        found = socket.getaddrinfo(*address)
    return all(ipaddress.ip_address(entry[4][0]).is_loopback for entry in found)


def _read_credentials(certificate: str, key: str) -> Guard:
    problem = f"cannot use {certificate!r} and {key!r} as a PEM certificate and its unlocked key"
    with os_errors(problem, InvalidArgumentError):
        # This comes first, since gRPC would only say that it cannot bind.
        tls = ssl.SSLContext(ssl.PROTOCOL_TLS_SERVER)
        tls.load_cert_chain(certificate, key, password="")
        pair = Path(key).read_bytes(), Path(certificate).read_bytes()
        return Guard(grpc.ssl_server_credentials([pair]), tls)


def _read_token(path: str) -> str:
    with os_errors(f"cannot read {path!r}", InvalidArgumentError):
        token = Path(path).read_text("utf-8-sig", errors="replace").strip()
    if not token or not all("!" <= character <= "~" for character in token):
        raise InvalidArgumentError(
            f"{path!r} must hold one token of printable ASCII, without spaces, saved as UTF-8"
        )
    return token
