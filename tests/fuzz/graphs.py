"""A graph is refused, or is validated and lowered to ONNX."""

from nnburst import hal
from nnburst.cli.conformance import vectors
from nnburst_server.backends import ModelFile
from nnburst_server.backends.hal_graph.program import needed_levels
from nnburst_server.system.memory_file import MemoryFile
from nnburst_shared.graph import wire
from nnburst_shared.proto import hal_pb2 as pb
from tests.support import graphs

MESSAGE = pb.Graph
_LONGEST_VECTOR = 6000


def seeds():
    models = {"add": graphs.adding(1.0), "while": graphs.counting_to(), "chain": graphs.chain(3)}
    for line in graphs.vector_lines():
        if len(line) < _LONGEST_VECTOR and not (case := vectors.parse("", line)).pool_values:
            kind = frozenset(case.operations), case.main.operands[0].type
            models.setdefault(kind, hal.Model(case.main, case.referenced, case.inline_values))
    return [wire.encode(model).SerializeToString() for model in models.values()]


def run(data):
    header = wire.MARK + (1).to_bytes(4, "little") + len(data).to_bytes(4, "little")
    file = MemoryFile(data if data.startswith(wire.MARK) else header + data)
    needed_levels(ModelFile(file.path, "the graph"))
