"""The least that a gRPC server can do. Listens at its argument until stdin closes."""

import sys
from concurrent.futures import ThreadPoolExecutor

import grpc

server = grpc.server(ThreadPoolExecutor())
echo = grpc.unary_unary_rpc_method_handler(lambda request, context: request)
server.add_registered_method_handlers("Echo", {"echo": echo})
server.add_insecure_port(sys.argv[1])
server.start()
sys.stdin.read()
server.stop(None)
