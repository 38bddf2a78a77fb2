"""The baselines of `nnburst bench`: the one place where the client imports an engine."""

import os
from collections.abc import Callable
from functools import partial

from nnburst_shared.contract.types import Array


def in_process(
    path: str, device: str, threads: int, feeds: dict[str, Array]
) -> Callable[[], object]:
    """`feeds` are in the model's order."""
    with open(path, "rb") as file:
        head = file.read(8)
    if head.endswith(b"TFL3"):
        return _litert(path, threads, feeds)
    if head.startswith(b"PK"):
        return _pytorch(path, device, threads, feeds)
    return _onnx_runtime(path, device, threads, feeds)


def _onnx_runtime(
    path: str, device: str, threads: int, feeds: dict[str, Array]
) -> Callable[[], object]:
    os.environ.setdefault("ORT_DISABLE_TELEMETRY", "1")
    import onnxruntime

    settings = onnxruntime.SessionOptions()
    settings.intra_op_num_threads = threads
    available = onnxruntime.get_available_providers()
    providers = [provider for provider in available if provider.lower().startswith(device.lower())]
    session = onnxruntime.InferenceSession(path, settings, providers or ["CPUExecutionProvider"])
    return partial(session.run, None, feeds)


def _litert(path: str, threads: int, feeds: dict[str, Array]) -> Callable[[], object]:
    from ai_edge_litert.interpreter import Interpreter

    interpreter = Interpreter(path, num_threads=threads)
    if signatures := interpreter.get_signature_list():
        name = "serving_default" if len(signatures) > 1 else None
        return partial(interpreter.get_signature_runner(name), **feeds)
    indices = [details["index"] for details in interpreter.get_input_details()]
    inputs = list(zip(indices, feeds.values(), strict=True))
    outputs = [details["index"] for details in interpreter.get_output_details()]
    for index, array in inputs:
        interpreter.resize_tensor_input(index, array.shape)
    interpreter.allocate_tensors()

    def run() -> list[Array]:
        for index, array in inputs:
            interpreter.set_tensor(index, array)
        interpreter.invoke()
        return [interpreter.get_tensor(index) for index in outputs]

    return run


def _pytorch(path: str, device: str, threads: int, feeds: dict[str, Array]) -> Callable[[], object]:
    import torch
    from torch.export.passes import move_to_device_pass
    from torch.utils import _pytree as pytree

    torch.set_num_threads(threads)
    with open(path, "rb") as file:
        program = move_to_device_pass(torch.export.load(file), device)
    module, tensors = program.module(), [torch.tensor(array) for array in feeds.values()]
    specs = [s.arg for s in program.graph_signature.input_specs if s.kind.name == "USER_INPUT"]

    def run() -> object:
        moved = (tensor.to(device) for tensor in tensors)
        flat = [spec.value if hasattr(spec, "value") else next(moved) for spec in specs]
        args, keywords = pytree.tree_unflatten(flat, program.call_spec.in_spec)
        with torch.no_grad():
            return pytree.tree_map_only(torch.Tensor, torch.Tensor.cpu, module(*args, **keywords))

    return run
