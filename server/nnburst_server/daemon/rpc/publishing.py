"""The methods of IDriver that change a name."""

import json
import math
import os
from collections.abc import Sequence
from contextlib import ExitStack
from functools import partial

from grpc import ServicerContext

from nnburst_shared.contract import limits
from nnburst_shared.contract.errors import (
    InvalidArgumentError,
    ResourceExhaustedError,
    os_errors,
    past_limit,
)
from nnburst_shared.contract.names import check_name
from nnburst_shared.contract.types import Pool
from nnburst_shared.contract.validation import check_pool
from nnburst_shared.proto import hal_pb2 as pb
from nnburst_shared.system.ownership import SHM_DIRECTORY
from nnburst_shared.system.raw_tensors import dtype_of_onnx_type
from nnburst_shared.system.segments import Segment

from ...tensors.weights import Weight
from ..catalogue import receipts
from ..catalogue.object_sources import ObjectSource
from ..catalogue.object_states import ObjectStates, StateFile
from ..catalogue.patience import Patience
from ..catalogue.snapshots import snapshot
from ..catalogue.sources import Source, open_pool
from ..catalogue.updates import is_overlaid, with_weights
from ..catalogue.versions import ModelKey, ModelSpec, Version
from ..driver import Driver
from .fields import deadline_of
from .preparation import FileNotVisibleError, decode_options, decode_source, store_option_data

# The engine prefers these to the weights in the file.
_WEIGHT_OPTIONS = "add_initializer", "add_external_initializers"


class PublishingService:
    def __init__(self, driver: Driver) -> None:
        self._driver = driver

    def publish(self, request: pb.PublishRequest, context: ServicerContext) -> pb.PublishReply:
        driver, model = self._driver, request.model
        with driver.sessions.get(request.device.session), ExitStack() as files:
            name, device = check_name(request.name), driver.devices.named(request.device.name)
            patience = _patience(request, context, files)
            if model.WhichOneof("kind") not in ("file", "graph", "python_object"):
                raise InvalidArgumentError(
                    "only a file, a graph or a Python object can be published"
                )
            if not 0 <= (idle_limit := request.idle_unload_seconds) <= math.inf:
                raise InvalidArgumentError(f"idle_unload is seconds above 0, not {idle_limit}")
            options = decode_options(model.options, pb.PrepareModelConfig())
            try:
                original, _ = decode_source(model, driver)
            except FileNotVisibleError:
                return pb.PublishReply(needs_content=True)
            if model.digest:
                original.expect(model.digest)
            if not 0 <= (call_timeout := request.call_timeout_seconds) <= math.inf:
                raise InvalidArgumentError(f"call_timeout is seconds above 0, not {call_timeout}")
            sources: Sequence[Source] = (
                original.with_twins(name)
                if isinstance(original, ObjectSource)
                else [snapshot(original)]
            )
            data = store_option_data(model.options)
            specs = [
                ModelSpec(ModelKey(s.identify().digest, device, options, data), s) for s in sources
            ]
            level = min(request.feature_level or driver.feature_level, driver.feature_level)
            version = Version(name, specs, idle_limit or None, None, level, call_timeout or None)
            return pb.PublishReply(version=driver.names.publish(version, patience, by_client=True))

    def update(self, request: pb.UpdateRequest, context: ServicerContext) -> pb.PublishReply:
        with self._driver.sessions.get(request.session) as session, ExitStack() as files:
            patience = _patience(request, context, files)
            kind = self._kind_of(request.name)
            has_state, has_weights = request.HasField("state"), bool(request.weights)
            is_for_model = request.HasField("data") or (
                has_state and has_weights and kind.takes_state
            )
            if not (has_state and not has_weights if kind.is_object else is_for_model):
                return kind
            if kind.is_object:
                receive = partial(_receive_state, request)
                number, states = self._driver.names.update_object(request.name, receive, patience)
                return pb.PublishReply(version=number, is_object=True, spare=states.spare)
            weights, state, spare = _decode_weights(request), None, ""
            if request.HasField("data"):
                check_pool(pool := Pool(request.data.name, request.data.size))
                shared = files.enter_context(open_pool(pool))
            else:
                states = self._driver.names.get(request.name).states
                (state := _receive_state(request, states)).withdraw()
                shared, spare = files.enter_context(open(state.path, "rb")), states.spare
            data = dict.fromkeys(weights, shared)
            for given in (given for given in request.weights if given.HasField("descriptor")):
                path = f"/proc/{session.client.pid}/fd/{given.descriptor}"
                if not os.path.isfile(path):
                    return pb.PublishReply(needs_content=True)
                data[given.name] = files.enter_context(open(path, "rb"))
            for name, weight in weights.items():
                if weight.offset + weight.size > os.fstat(data[name].fileno()).st_size:
                    raise InvalidArgumentError(f"the weight {name!r} runs past the end of its data")

            def make(present: ModelSpec) -> Source:
                options = json.loads(present.key.options.options_json or "{}")
                for option in _WEIGHT_OPTIONS:
                    for name in weights.keys() & options.get(option, ()):
                        raise InvalidArgumentError(
                            f"the weight {name!r} comes from the option {option}; publish anew"
                        )
                return with_weights(snapshot(present.source), weights, data, state)

            number = self._driver.names.update(request.name, make, weights, patience)
            return pb.PublishReply(version=number, spare=spare)

    def findName(self, request: pb.FindNameRequest, context: ServicerContext) -> pb.PublishReply:
        with self._driver.sessions.get(request.session):
            return self._kind_of(request.name)

    def unpublish(self, request: pb.UnpublishRequest, context: ServicerContext) -> pb.StatusReply:
        with self._driver.sessions.get(request.session):
            self._driver.names.unpublish(request.name, Patience(None, context.is_active))
        return pb.StatusReply()

    def _kind_of(self, name: str) -> pb.PublishReply:
        if (version := self._driver.names.find(name)).is_object:
            return pb.PublishReply(is_object=True)
        return pb.PublishReply(takes_state=is_overlaid(version.replicas[0].source))


def _patience(
    request: pb.PublishRequest | pb.UpdateRequest, context: ServicerContext, files: ExitStack
) -> Patience:
    sign = partial(receipts.sign, request.receipt, files)
    return Patience(deadline_of(request), context.is_active, sign)


def _receive_state(request: pb.UpdateRequest, states: ObjectStates) -> StateFile:
    pool = Segment.attach(Pool(request.state.name, request.state.size))
    with os_errors("cannot take the state over", ResourceExhaustedError):
        state = StateFile(states.folder, request.keys)
        os.rename(f"{SHM_DIRECTORY}/{pool.name}", state.offer)
    return state


def _decode_weights(request: pb.UpdateRequest) -> dict[str, Weight]:
    weights: dict[str, Weight] = {}
    for given in request.weights:
        if given.name in weights:
            raise InvalidArgumentError(f"the weight {given.name!r} is given twice")
        try:
            dtype = dtype_of_onnx_type(given.element_type)
        except (TypeError, ValueError):
            raise InvalidArgumentError(f"the weight {given.name!r} has no element type") from None
        if dtype.hasobject:
            raise InvalidArgumentError(f"the weight {given.name!r} holds strings; publish a file")
        weight = weights[given.name] = Weight(dtype, tuple(given.extents), given.offset)
        if min((weight.offset, *weight.shape)) < 0:
            raise InvalidArgumentError(f"the weight {given.name!r} has a negative extent or offset")
    if not weights:
        raise InvalidArgumentError("an update needs at least one weight")
    if (total := sum(weight.size for weight in weights.values())) > limits.MEMORY_BYTES_PER_CLIENT:
        raise past_limit("bytes in an update", total, limits.MEMORY_BYTES_PER_CLIENT)
    return weights
