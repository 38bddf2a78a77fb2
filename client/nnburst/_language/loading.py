"""Loads a model and its tokenizer, or has the user's factory do so."""

import inspect
from collections.abc import Callable
from typing import Any

from nnburst import InvalidArgumentError

try:
    import torch
    import transformers
except ModuleNotFoundError as error:
    error.add_note("A language model needs `pip install 'nnburst[transformers]'`.")
    raise


async def load_model(
    source: str | Callable[..., Any],
    args: tuple[Any, ...],
    kwargs: dict[str, Any],
    dtype: str | None,
    device: str | None,
) -> tuple[Any, Any]:
    if dtype not in (None, "auto", "float16", "bfloat16", "float32", "float64"):
        raise InvalidArgumentError(f"dtype must be a float type or 'auto', not {dtype!r}")
    if device and torch.device(device).type == "cuda" and not torch.cuda.is_available():
        raise InvalidArgumentError(f"device={device!r} needs a GPU, and PyTorch finds none")
    if isinstance(source, str):
        return _from_pretrained(source, args, kwargs, dtype, device)
    built = source(*args, **kwargs)
    built = await built if inspect.isawaitable(built) else built
    if not (isinstance(built, tuple | list) and len(built) == 2 and hasattr(built[0], "generate")):
        raise InvalidArgumentError(
            f"the factory must return a model and its tokenizer, not {built!r:.200}"
        )
    model, tokenizer = built
    if model.config.is_encoder_decoder:
        raise InvalidArgumentError(f"{type(model).__name__} is no causal model; use nnburst.share")
    if dtype not in (None, "auto") and model.dtype != getattr(torch, str(dtype)):
        model.to(getattr(torch, str(dtype)))
    return (model.to(device) if device else model).eval(), tokenizer


def _from_pretrained(
    name: str, args: tuple[Any, ...], kwargs: dict[str, Any], dtype: str | None, device: str | None
) -> tuple[Any, Any]:
    if not device and "device_map" not in kwargs:
        device = "cuda" if torch.cuda.is_available() else "cpu"
    # Most CPUs are slow in half precision.
    dtype = dtype or ("float32" if device == "cpu" else "auto")
    model = transformers.AutoModelForCausalLM.from_pretrained(
        name, *args, **{"dtype": dtype} | kwargs
    )
    where = "cache_dir", "local_files_only", "revision", "subfolder", "token", "trust_remote_code"
    tokenizer = transformers.AutoTokenizer.from_pretrained(
        name, **{key: kwargs[key] for key in where if key in kwargs}
    )
    return model.to(device) if device else model, tokenizer
