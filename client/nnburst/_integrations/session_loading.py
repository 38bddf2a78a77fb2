"""Loads the model behind a session: on which provider, and whether other sessions share it."""

import os
import warnings
from collections.abc import Mapping
from contextlib import suppress
from typing import Any

from nnburst_shared.contract.devices import device_name
from nnburst_shared.contract.errors import DeviceUnavailableError

from .. import _onnxruntime_watch as watch
from .. import hal
from .._api.model import Model, load
from .._calls.load_spec import private_options
from .run_settings import SessionModel
from .session_settings import CPU, SessionSettings

# It runs no operator of its own, and `get_available_providers` lists it before the CPU.
_AZURE = "AzureExecutionProvider"
_WRITTEN_FILE = "optimized_model_filepath"


def load_session(
    source: hal.ModelSource, settings: SessionSettings, keywords: Mapping[str, Any]
) -> tuple[Model, dict[str, dict[str, str]]]:
    """Loads on the first provider that works. Like the engine, it warns of the others.

    `keywords` are `load`'s, and come before `settings`. It also returns the providers left.
    """
    options = settings.options | dict(keywords.get("options") or {})
    given = {"threads": settings.threads, **keywords}
    if "device" in keywords:
        return _load(source, given, options), {CPU: {}}
    listed = settings.providers | {CPU: settings.providers.get(CPU, {})}
    with hal.connect(keywords.get("address")) as connection:
        for provider in list(listed):
            if device_name(provider) not in connection.device_names:
                _pass_over(f"the driver has no provider {provider!r}")
                del listed[provider]
        is_idle = not listed.get(_AZURE) and "register_custom_ops_library" not in options
        left = [entry for entry in listed.items() if entry[0] != _AZURE or not is_idle]
        while True:
            (provider, own), *left = left
            further = [entry for entry in left if entry != (CPU, {})]
            placed = {"provider_options": own, "further_providers": further}
            device, number = device_name(provider), own.get("device_id", "0")
            given["device"] = device if number == "0" or provider == CPU else f"{device}:{number}"
            try:
                model = _load(source, given, {k: v for k, v in placed.items() if v} | options)
                return model, listed
            except DeviceUnavailableError as error:
                if provider == CPU:
                    raise
                _pass_over(str(error))
                del listed[provider]


def _load(source: hal.ModelSource, keywords: dict[str, Any], options: dict[str, Any]) -> Model:
    def with_options(**more: object) -> Model:
        given: dict[str, Any] = keywords | {"options": options | more}
        return load(source, **given)

    private = private_options()
    if options.get("enable_profiling"):
        return with_options(**private)
    written = _modified(options.get(_WRITTEN_FILE))
    model = with_options()
    facts = SessionModel(model, b"").facts
    if facts.get("is_seeded") or (facts.get("is_random") and watch.seeds):
        with model:  # Its numbers must start from the seed, whoever else has drawn some.
            seed = {"set_seed": watch.seeds[0]} if watch.seeds else {}
            return with_options(**private, **seed)
    if options.get(_WRITTEN_FILE) and _modified(options[_WRITTEN_FILE]) == written:
        with_options(**private).close()  # The model was loaded already, so nothing was written.
    return model


def _modified(path: str | None) -> int | None:
    with suppress(OSError):
        return os.stat(path).st_mtime_ns if path else None
    return None


def _pass_over(reason: str) -> None:
    warnings.warn(f"{reason}; trying the next provider", stacklevel=2)
