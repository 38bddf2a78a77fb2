"""Sends a model and its options to the driver, to be prepared or published."""

import os
from collections.abc import Callable, Mapping
from typing import TypeVar

from nnburst_shared.contract.errors import InvalidArgumentError
from nnburst_shared.contract.options import encode_options
from nnburst_shared.contract.types import PadValue
from nnburst_shared.proto import hal_pb2 as pb
from nnburst_shared.system.option_paths import portable_options
from nnburst_shared.system.paths import read_model

from ._options import encode_sequence_options, shared_data
from ._sources import AnySource, described

_Result = TypeVar("_Result")


class NeedsContentError(Exception):
    """The driver does not see the file that this process sees at the path."""

    def __init__(self, model: pb.Model) -> None:
        super().__init__(os.fsdecode(model.file.path))


class ModelSender:
    def __init__(
        self,
        threads: int | None,
        options: Mapping[str, object] | None,
        signature: str | None,
        max_batch: int,
        state: Mapping[str, str] | None,
        pad: Mapping[str, PadValue] | None,
    ) -> None:
        try:
            self._encoded = encode_options(portable_options(dict(options or {})))
            engine = pb.EngineOptions(
                threads=threads or 0,
                options_json=self._encoded.text,
                signature=signature or "",
                max_batch=max_batch,
            )
        except (TypeError, ValueError) as error:
            raise InvalidArgumentError(
                "threads and max_batch are ints, signature is a str, and options is a dict of JSON "
                f"values and arrays: {error}"
            ) from None
        engine.MergeFrom(encode_sequence_options(state, pad))
        self.fields = pb.Model(options=engine)
        """What the message has beside the model itself."""

    def send(self, model: AnySource, call: Callable[[pb.Model], _Result]) -> _Result:
        """If `call` raises NeedsContentError, it is called again with the file's content."""
        try:
            return self._send(model, call)
        except NeedsContentError as error:
            path = str(error)
        try:
            return self._send(read_model(path), call)
        except InvalidArgumentError as error:
            raise InvalidArgumentError(
                f"the driver sees another file, or none, at {path!r}, so the content was sent: "
                f"{error}"
            ) from None

    def _send(self, model: AnySource, call: Callable[[pb.Model], _Result]) -> _Result:
        with described(model) as message, shared_data(self._encoded) as data:
            message.MergeFrom(self.fields)
            message.options.MergeFrom(pb.EngineOptions(data=data))
            return call(message)
