"""PyTorch gives float32 linear layers to MKL, which is slow on AMD's processors. oneDNN is not."""

from functools import partial
from pathlib import Path
from typing import Any

import torch


def use_onednn_on_amd(model: Any) -> None:
    if model.device.type != "cpu" or not torch.backends.mkldnn.is_available():
        return
    if "AuthenticAMD" not in Path("/proc/cpuinfo").read_text():
        return
    for layer in model.modules():
        is_plain = type(layer) is torch.nn.Linear and "forward" not in vars(layer)
        if is_plain and type(layer.weight) is torch.nn.Parameter:
            layer.forward = partial(_forward, layer)


def _forward(layer: Any, rows: Any) -> Any:
    if rows.dtype != torch.float32 or rows.dim() < 2 or not rows.numel():
        return torch.nn.functional.linear(rows, layer.weight, layer.bias)
    return torch.nn.functional.linear(rows.to_mkldnn(), layer.weight, layer.bias).to_dense()
