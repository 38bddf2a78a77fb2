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

from nnburst_shared.contract.errors import InvalidArgumentError, os_errors
from nnburst_shared.contract.serve_options import HostAndPort


class Listener(NamedTuple):
    address: HostAndPort
    credentials: grpc.ServerCredentials | None
    token: str


def read_listener(arguments: argparse.Namespace) -> Listener | None:
    certificate, key, token_file = arguments.tls_cert, arguments.tls_key, arguments.token_file
    if not (address := arguments.listen):
        if certificate or key or token_file or arguments.insecure:
            raise InvalidArgumentError("TLS, a token and --insecure are for --listen; add that")
        return None
    if bool(certificate) != bool(key):
        raise InvalidArgumentError("--tls-cert and --tls-key go together")
    if not (certificate and token_file) and not arguments.insecure and not _is_loopback(address):
        raise InvalidArgumentError(
            f"other hosts can reach {address}; give --tls-cert, --tls-key and --token-file, "
            "or waive them with --insecure"
        )
    credentials = _read_credentials(certificate, key) if certificate else None
    return Listener(address, credentials, _read_token(token_file) if token_file else "")


class TokenCheck(grpc.ServerInterceptor):
    """Refuses a call by its headers, before its message is read."""

    def __init__(self, token: str) -> None:
        self._expected = f"Bearer {token}".encode()

    def intercept_service(
        self, continuation: Callable[..., Any], details: grpc.HandlerCallDetails
    ) -> Any:
        given = dict(details.invocation_metadata).get("authorization", "")
        if hmac.compare_digest(str(given).encode(errors="replace"), self._expected):
            return continuation(details)
        return grpc.stream_stream_rpc_method_handler(_refuse)


def _refuse(requests: object, context: grpc.ServicerContext) -> Any:
    context.abort(grpc.StatusCode.UNAUTHENTICATED, "send the header authorization: Bearer TOKEN")


def _is_loopback(address: HostAndPort) -> bool:
    with os_errors(f"cannot listen on {address}", InvalidArgumentError):
        found = socket.getaddrinfo(*address)
    return all(ipaddress.ip_address(entry[4][0]).is_loopback for entry in found)


def _read_credentials(certificate: str, key: str) -> grpc.ServerCredentials:
    problem = f"cannot use {certificate!r} and {key!r} as a PEM certificate and its unlocked key"
    with os_errors(problem, InvalidArgumentError):
        # gRPC would only say that it cannot bind.
        ssl.SSLContext(ssl.PROTOCOL_TLS_SERVER).load_cert_chain(certificate, key, password="")
        return grpc.ssl_server_credentials(
            [(Path(key).read_bytes(), Path(certificate).read_bytes())]
        )


def _read_token(path: str) -> str:
    with os_errors(f"cannot read {path!r}", InvalidArgumentError):
        token = Path(path).read_text("utf-8-sig", errors="replace").strip()
    if not token or not all("!" <= character <= "~" for character in token):
        raise InvalidArgumentError(
            f"{path!r} must hold one token of printable ASCII, without spaces, saved as UTF-8"
        )
    return token
