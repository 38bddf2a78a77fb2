"""Makes the content of a model's next version from its present one, and some new weights."""

import hashlib
import os
from collections.abc import Iterable, Mapping
from contextlib import suppress
from dataclasses import replace
from functools import partial
from typing import BinaryIO

from nnburst_shared.contract.elements import round_up
from nnburst_shared.contract.errors import InvalidArgumentError
from nnburst_shared.system.raw_tensors import dtype_of_onnx_type

from ... import onnx_outline
from ...onnx_outline import splicing
from ...onnx_outline.splicing import Extract, Piece, StoredTensor
from ...weights import Weight, WeightFile, check_weight
from .scratch_files import ScratchFile, ScratchFolder
from .snapshots import Snapshot, scratch_copy, storing
from .sources import Content, Source


def with_weights(source: Source, weights: Mapping[str, Weight], data: BinaryIO) -> Snapshot:
    """The offsets of `weights` are in `data`."""
    with storing(source), open(source.path, "rb") as file:
        if splicing.is_onnx(file):
            return _spliced(source, file, weights, data)
        return _overlaid(source, weights, data)


def _spliced(
    source: Source, model: BinaryIO, weights: Mapping[str, Weight], data: BinaryIO
) -> Snapshot:
    tensors = list(splicing.initialisers(model))
    if weights.keys() - {tensor.name for tensor in tensors}:
        tensors += splicing.inner_tensors(model)
    own = _described(tensors)
    for name, weight in weights.items():
        check_weight(name, weight, own)
    file = source.identify().file
    folder = ScratchFolder() if file.external_files else None
    contents = {}
    for tensor in (tensor for tensor in tensors if tensor.name in weights):
        # Two subgraphs may each have a weight of that name.
        check_weight(tensor.name, weight := weights[tensor.name], _described([tensor]))
        values = Extract(data, weight.offset, weight.size)
        if folder and tensor.outline.is_external:  # A model's own file is limited to 2 GB.
            location = f"{hashlib.sha256(os.fsencode(tensor.name)).hexdigest()}.bin"
            _write([values], folder.place(location))
            contents[tensor.field] = splicing.external_tensor(tensor, location)
        else:
            contents[tensor.field] = splicing.inline_tensor(tensor, values)
    copy = scratch_copy(partial(_write_scratch, splicing.splice(model, contents)))
    names = _link_weights(copy, file.folder, folder) if folder else ()
    file = replace(
        file,
        path=copy.path,
        external_files=names,
        compiled=b"",
        folder=folder.path if folder else "",
    )
    return Snapshot(source, Content(file, _new_digest()), (copy, folder))


def _overlaid(source: Source, weights: Mapping[str, Weight], data: BinaryIO) -> Snapshot:
    """For other formats. The backend checks the weights, and puts them in place."""
    file, _, earlier = source.identify()
    placed: dict[str, Weight] = {}
    pieces: list[Piece] = []
    with open(earlier.path if earlier else os.devnull, "rb") as earlier_data:
        kept = {n: w for n, w in earlier.weights.items() if n not in weights} if earlier else {}
        end = 0
        for origin, some in (earlier_data, kept), (data, weights):
            for name, weight in some.items():
                placed[name] = weight._replace(offset=round_up(end))
                pieces += (bytes(round_up(end) - end), Extract(origin, weight.offset, weight.size))
                end = round_up(end) + weight.size
        copy = scratch_copy(partial(_write_scratch, pieces))
    # Only the first version owns the model's file. The weights of the others go with them.
    first = source.storage[0] if earlier and isinstance(source, Snapshot) else source
    content = Content(file, _new_digest(), WeightFile(copy.path, placed))
    return Snapshot(source, content, (first, copy))


def _described(tensors: Iterable[StoredTensor]) -> dict[str, Weight]:
    described = {}
    for name, outline, _ in tensors:
        with suppress(TypeError, ValueError):  # A type that no array has cannot be updated.
            dtype = dtype_of_onnx_type(outline.element_type)
            described[name] = Weight(dtype, tuple(outline.extents))
    return described


def _link_weights(model: ScratchFile, earlier: str, folder: ScratchFolder) -> tuple[str, ...]:
    """Brings over the files that the model still uses, and returns the names of all."""
    with open(model.path, "rb") as file:
        names = onnx_outline.external_files(file)
    for name in names:
        with suppress(FileExistsError, FileNotFoundError):  # It is new, or the options supply it.
            os.link(os.path.join(earlier, name), folder.place(name))
    return tuple(name for name in names if os.path.exists(folder.place(name)))


def _write_scratch(pieces: Iterable[Piece], file: ScratchFile) -> None:
    _write(pieces, file.path)


def _write(pieces: Iterable[Piece], path: str) -> None:
    with open(path, "wb") as target:
        for piece in pieces:
            if isinstance(piece, bytes):
                target.write(piece)
                target.flush()
                continue
            origin, offset, left = piece
            while left:
                if not (sent := os.sendfile(target.fileno(), origin.fileno(), offset, left)):
                    raise InvalidArgumentError("the weights' memory shrank while it was read")
                offset, left = offset + sent, left - sent


def _new_digest() -> bytes:
    """Hashing the content would take longer than all the rest of an update."""
    return os.urandom(32)
