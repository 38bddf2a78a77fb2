"""Makes the content of a model's next version from its present one, and some new weights."""

import hashlib
import os
import shutil
from collections.abc import Iterable, Mapping
from contextlib import suppress
from functools import partial
from typing import BinaryIO

from nnburst_shared.contract.elements import round_up
from nnburst_shared.contract.errors import InvalidArgumentError
from nnburst_shared.system.raw_tensors import dtype_of_onnx_type

from ... import onnx_outline
from ...backends import ModelFile
from ...onnx_outline import splicing
from ...onnx_outline.splicing import Extract, Piece, StoredTensor
from ...system.memory_file import MemoryFile
from ...tensors.weights import Weight, WeightFile, check_weight
from .object_states import StateFile
from .scratch_files import ScratchFile, ScratchFolder
from .snapshots import MODEL_NAME, Snapshot, scratch_copy, storing
from .sources import Content, Source

# ONNX Runtime loads a model twice as fast if it can map the weights. But it gives such a model
# fewer sessions than a small one, and its shape inference reads only weights that are inline.
_LEAST_MODEL_BYTES_TO_MAP, _LEAST_WEIGHT_BYTES_TO_MAP = 8 << 20, 64 << 10
_OWN_SUFFIX = ".nnburst-weight"
_Data = Mapping[str, BinaryIO]


def with_weights(
    source: Source, weights: Mapping[str, Weight], data: _Data, state: StateFile | None
) -> Snapshot:
    """`data` has the file that each weight lies in. That may be a `state`, which can be kept."""
    with storing(source), open((file := source.identify().file).path, "rb") as model:
        if not splicing.is_onnx(model):
            return _overlaid(source, weights, data, state)
        values = _find_places(model, weights, data)
        if file.external_files:
            return _spliced_in_folder(source, model, values)
        is_large = os.path.getsize(file.path) > _LEAST_MODEL_BYTES_TO_MAP
        if is_large and any(_is_worth_mapping(*pair) for pair in values):
            with suppress(OSError):  # There is no folder for temporary files, or no room in it.
                return _spliced_in_folder(source, model, values)
        contents = {tensor.field: splicing.inline_tensor(tensor, new) for tensor, new in values}
        copy = scratch_copy(partial(_write, splicing.splice(model, contents)))
    return Snapshot(source, Content(ModelFile(copy.path, file.label), _new_digest()), [copy])


def is_overlaid(source: Source) -> bool:
    """Whether its updates lie in one file beside the model's own."""
    if isinstance(source, Snapshot) and source.identify().weights:
        return True
    with suppress(OSError), open(source.path, "rb") as model:
        return not splicing.is_onnx(model)
    return False


def _find_places(
    model: BinaryIO, weights: Mapping[str, Weight], data: _Data
) -> list[tuple[StoredTensor, Extract]]:
    tensors = list(splicing.initialisers(model))
    if weights.keys() - {tensor.name for tensor in tensors}:
        tensors += splicing.inner_tensors(model)
    own = _described(tensors)
    for name, weight in weights.items():
        check_weight(name, weight, own)
    places = []
    for tensor in (tensor for tensor in tensors if tensor.name in weights):
        # Two subgraphs may each have a weight of that name.
        check_weight(tensor.name, weight := weights[tensor.name], _described([tensor]))
        places.append((tensor, Extract(data[tensor.name], weight.offset, weight.size)))
    return places


def _is_worth_mapping(tensor: StoredTensor, new: Extract) -> bool:
    return tensor.is_of_main_graph and new.size >= _LEAST_WEIGHT_BYTES_TO_MAP


def _spliced_in_folder(
    source: Source, model: BinaryIO, values: Iterable[tuple[StoredTensor, Extract]]
) -> Snapshot:
    earlier, folder, contents = source.identify().file, ScratchFolder(), {}
    for tensor, new in values:
        if tensor.outline.is_external or _is_worth_mapping(tensor, new):
            location = hashlib.sha256(os.fsencode(tensor.name)).hexdigest() + _OWN_SUFFIX
            _adopt(new, folder.place(location))
            contents[tensor.field] = splicing.external_tensor(tensor, location)
        else:
            contents[tensor.field] = splicing.inline_tensor(tensor, new)
    _write(splicing.splice(model, contents), path := folder.place(MODEL_NAME))
    tensors = onnx_outline.read(path).external_tensors
    names = tuple(sorted({tensor.file for tensor in tensors}))
    # Outside the main graph's initialisers, the engine refuses a file that has two names.
    needs_copy = {tensor.file for tensor in tensors if not tensor.is_initialiser}
    for name in set(names) & set(earlier.external_files):
        if not os.path.exists(place := folder.place(name)):
            bring = shutil.copyfile if name in needs_copy else os.link
            bring(os.path.join(earlier.folder, name), place)
    # The options supply the others.
    names = tuple(name for name in names if os.path.exists(os.path.join(folder.path, name)))
    folder.keep([MODEL_NAME, *names])
    may_map = earlier.may_map_weights or not earlier.external_files
    file = ModelFile(path, earlier.label, names, folder=folder.path, may_map_weights=may_map)
    return Snapshot(source, Content(file, _new_digest()), [folder])


def _overlaid(
    source: Source, weights: Mapping[str, Weight], data: _Data, state: StateFile | None
) -> Snapshot:
    """For other formats. The backend checks the weights, and puts them in place."""
    file, _, earlier = source.identify()
    kept = {n: w for n, w in earlier.weights.items() if n not in weights} if earlier else {}
    copy: ScratchFile | MemoryFile | StateFile
    is_aligned = all(weight.offset == round_up(weight.offset) for weight in weights.values())
    if state and is_aligned and not kept and len(set(data.values())) == 1:
        copy, placed = state, dict(weights)
    else:
        with open(earlier.path if earlier else os.devnull, "rb") as earlier_data:
            copy, placed = _gathered(
                kept | dict(weights), dict.fromkeys(kept, earlier_data) | {**data}
            )
    # Only the first version owns the model's file. The weights of the others go with them.
    first = source.storage[0] if earlier and isinstance(source, Snapshot) else source
    content = Content(file, _new_digest(), WeightFile(copy.path, placed, copy is state))
    return Snapshot(source, content, (first, copy))


def _gathered(
    weights: Mapping[str, Weight], data: _Data
) -> tuple[ScratchFile | MemoryFile, dict[str, Weight]]:
    """A file with them all, and where each lies in it."""
    placed, end = {}, 0
    pieces: list[Piece] = []
    for name, weight in weights.items():
        placed[name] = weight._replace(offset=round_up(end))
        pieces += (bytes(round_up(end) - end), Extract(data[name], weight.offset, weight.size))
        end = round_up(end) + weight.size
    return scratch_copy(partial(_write, pieces)), placed


def _described(tensors: Iterable[StoredTensor]) -> dict[str, Weight]:
    described = {}
    for name, outline, _ in tensors:
        with suppress(TypeError, ValueError):  # A type that no array has cannot be updated.
            dtype = dtype_of_onnx_type(outline.element_type)
            described[name] = Weight(dtype, tuple(outline.extents))
    return described


def _adopt(values: Extract, path: str) -> None:
    """A nameless file that the client has written for this weight alone needs no copying."""
    found = os.fstat(descriptor := values.file.fileno())
    if not found.st_nlink and (values.offset, values.size) == (0, found.st_size):
        with suppress(OSError):  # It is on another file system.
            # Only with a folder's descriptor does Python follow the link.
            return os.link(f"/proc/self/fd/{descriptor}", path, src_dir_fd=descriptor)
    return None if os.path.exists(path) else _write([values], path)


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
