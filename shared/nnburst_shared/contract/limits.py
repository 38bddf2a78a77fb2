"""The driver's limits. docs/failures.md lists them for users."""

MESSAGE_BYTES = 1 << 20
MODEL_FILE_BYTES = 2 << 30
EXTERNAL_WEIGHTS_BYTES = 256 << 30
OPTION_DATA_BYTES = 64 << 30
RANK = 32
THREADS = 1024
BATCH_ROWS = 65536
STATE_BYTES_PER_CLIENT = 4 << 30
STATE_BYTES = 32 << 30
"""Of all the clients of one loaded model."""
POOLS_PER_REQUEST = 256
HINTS = 256
HINT_BYTES = 64 << 10
OBJECTS_PER_CLIENT = 1024
"""Prepared models, bursts, executions, buffers and fences together."""
POOLS_PER_CLIENT = 4096
MEMORY_BYTES_PER_CLIENT = 64 << 30
CLIENTS = 4096
BURSTS_PER_WORKER = 16384
"""As many as the board has bits for."""
MODELS = 256
NAME_CHARACTERS = 255
CONFIG_FILE_BYTES = 1 << 20
REPLICAS = 64
CONCURRENCY = 1024
REQUIREMENT_CHARACTERS = 16 << 10
STREAMS_PER_CLIENT = 1024
DEFAULT_LOOP_TIMEOUT_NS = 2 * 10**9
LOOP_TIMEOUT_NS = 15 * 10**9
LEASE_NS = 3600 * 10**9
GRAPH_OPERANDS = 1 << 20
GRAPH_DEPTH = 32
GRAPH_TENSOR_ELEMENTS = 2**31 - 1
SEQUENCES = 1024
"""This and the next four apply to the Unix socket, and again to other hosts."""
OPEN_STREAMS = 2048
"""Of ModelStreamInfer."""
WATCHES = 1024
"""Streams of the health and reflection services."""
WAITING_CALLS = 8192
"""Of one kind, for a thread."""
BODY_BYTES_AT_ONCE = 256 << 20
"""Of large bodies in memory. Beyond it they take turns."""
CONNECTIONS = 8192
"""To each TCP port."""
INLINE_TENSOR_BYTES = 1 << 30
"""A message of the Open Inference Protocol."""
JSON_BYTES = 64 << 20
"""The JSON of one in the REST form, which takes many times its size to parse."""
