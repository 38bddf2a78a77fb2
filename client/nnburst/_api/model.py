"""`load` and `Model`."""

import copy
import threading
from collections.abc import Iterable, Mapping
from functools import partial
from typing import TYPE_CHECKING, Any

from nnburst_shared.calls.layout import InputTensor
from nnburst_shared.calls.stakes import Stake
from nnburst_shared.calls.workspaces import IDLE, MOST_IDLE
from nnburst_shared.contract import defaults, wire
from nnburst_shared.contract.elements import byte_size
from nnburst_shared.contract.errors import InvalidArgumentError
from nnburst_shared.contract.interfaces import is_same_interface
from nnburst_shared.contract.types import Array, Interface, PadValue
from nnburst_shared.system import extensions
from nnburst_shared.system.address import Address, chosen_path
from nnburst_shared.system.clock import check_keep, deadline_after, seconds_left
from nnburst_shared.system.closing import Closing

from .. import hal
from .._calls import copying
from .._calls.array_workspace import ArrayWorkspace
from .._calls.lender import Lender, calls_at_once
from .._calls.load_spec import LoadSpec
from .._calls.pending_call import PendingCall, in_background
from .._calls.placed_call import PlacedCall
from .._calls.resilient_model import ResilientPreparedModel, interface_of
from .bound_call import BoundCall
from .coercion import OnGpuError
from .signature import ModelSignature

if TYPE_CHECKING:
    from .._calls.gpu_caller import GpuCaller
    from .gpu_run import GpuRun

_PICKLE_FORMAT = 2
_NO_INPUTS: Mapping[str, Any] = {}


def load(
    model: hal.ModelSource,
    *,
    address: Address | None = None,
    device: str = defaults.DEVICE,
    threads: int | None = None,
    options: Mapping[str, object] | None = None,
    signature: str | None = None,
    max_batch: int = defaults.MAX_BATCH,
    state: Mapping[str, str] | None = None,
    pad: Mapping[str, PadValue] | None = None,
    keep: float = 0,
    timeout: float | None = None,
    feature_level: int | None = None,
    transport: str = "channel",
) -> "Model":
    """Loads a model in the driver, or shares the copy that is already there.

    `model` is a path, a file's bytes, a hal.Model, or a served or published name. With `address`
    or NNBURST_ADDRESS it connects there; otherwise it starts this environment's driver if need be.
    `threads` is for each execution, `options` are the engine's own, `timeout` is the seconds that
    loading may take, and `feature_level` is a ceiling. A `max_batch` above 1 is your word that rows
    are independent, and lets waiting requests of all clients run together.

    `state` maps outputs, which then stay in the driver, to the inputs that they become in this
    Model's next call. `pad` maps inputs to the values that fill them to a batch's longest.
    The model stays loaded for `keep` seconds after its last client has gone.

    A Model that is loaded by a name follows it, and has its options except for those given here.
    """
    extensions.warn_once_if_missing(copying.EXTENSION)
    deadline = deadline_after(timeout)
    source = hal.resolve_source(model)
    is_name = isinstance(source, hal.ServedName)
    if device is defaults.DEVICE:
        device = "" if is_name else "cpu"
    elif device == "":
        raise InvalidArgumentError("device is empty; leave it out, or give one such as 'cpu'")
    if max_batch is defaults.MAX_BATCH:
        max_batch = 0 if is_name else 1
    engine: dict[str, Any] = {
        "threads": threads,
        "options": copy.deepcopy(options),
        "signature": signature,
        "max_batch": max_batch,
        "state": copy.copy(state),
        "pad": copy.copy(pad),
    } | ({"keep": keep} if check_keep(keep) else {})
    resilient = ResilientPreparedModel(
        LoadSpec(source, chosen_path(address), device, feature_level, transport, engine)
    )
    try:
        prepared = resilient.prepared(deadline)
    except BaseException:
        resilient.close()
        raise
    return Model(resilient, interface_of(prepared))


class Model(Closing):
    """A model in the driver. It works from any thread, after fork(), and pickled."""

    __module__ = "nnburst"  # Pickles then use the public name, which never moves.
    _config: Mapping[str, Any] = {}
    _gpu_caller: "GpuCaller | None" = None

    def __init__(self, resilient: ResilientPreparedModel, interface: Interface) -> None:
        self._resilient = resilient
        self._follows = bool(resilient.spec.followed)
        self._thread = threading.local()
        self._latest_version = resilient.current.version if resilient.current else 0
        self._use(interface)

    @property
    def version(self) -> int | None:
        """For a name, the version that answered this thread's latest call. None for other models.

        Before such a call, it is the latest version that this Model has met.
        """
        return getattr(self._thread, "version", self._latest_version) or None

    @property
    def metadata(self) -> dict[str, Any]:
        """What the model's file says about itself, such as an ONNX file's producer."""
        return copy.deepcopy(self._resilient.prepared(None).metadata)

    def run(
        self,
        inputs: Any = _NO_INPUTS,
        *,
        outputs: Iterable[str] | None = None,
        timeout: float | None = None,
    ) -> dict[str, Array]:
        """Runs on a dict of inputs, or the only input, and returns arrays that the caller owns.

        If an input is a CUDA tensor, the results are tensors on its GPU.
        """
        deadline = None if timeout is None else deadline_after(timeout)
        signature, lender = self._calling
        try:
            wanted = (
                signature.all_outputs
                if outputs is None
                else signature.wanted(outputs := _again(outputs))
            )
            try:
                workspace = lender.idle.pop()
            except IndexError:
                workspace = lender.lend(deadline)
            try:
                if not (results := workspace.run_plain(inputs, wanted, deadline, signature.feeds)):
                    results = workspace.run_converted(inputs, wanted, deadline, signature.feeds)
                if self._follows:
                    self._thread.version = self._latest_version = workspace.model_version
                return results
            finally:
                if (
                    workspace.state is IDLE
                    and not lender.abandoned
                    and len(lender.idle) < MOST_IDLE
                ):
                    lender.idle.append(workspace)
                else:
                    lender.give_back(workspace)
        except OnGpuError:
            pass
        except InvalidArgumentError:
            if not self._has_moved_on(signature, deadline):
                raise
            return self.run(inputs, outputs=outputs, timeout=deadline and seconds_left(deadline))
        on_gpu = self._gpu_run(signature, inputs, wanted)
        if answer := on_gpu.run_on_gpu(deadline):
            return self._note_version(*answer)
        inputs, timeout = on_gpu.inputs_on_host(), deadline and seconds_left(deadline)
        return on_gpu.results_on_gpu(self.run(inputs, outputs=outputs, timeout=timeout))

    async def run_async(
        self,
        inputs: Any = _NO_INPUTS,
        *,
        outputs: Iterable[str] | None = None,
        timeout: float | None = None,
    ) -> dict[str, Array]:
        """`run`, waiting on the event loop. Cancelling it cancels the execution."""
        deadline = None if timeout is None else deadline_after(timeout)
        outputs = None if outputs is None else _again(outputs)
        while True:
            signature, lender = self._calling
            try:
                feeds, wanted = signature.feeds(inputs), signature.wanted(outputs)
                workspace, turn = await lender.lend_async(deadline)
                try:
                    call = workspace.copy_in(feeds, wanted)
                    await PendingCall(workspace, call, deadline).wait_on_loop()
                    if self._follows:
                        self._thread.version = self._latest_version = workspace.model_version
                    return workspace.copy_out(call)
                finally:
                    lender.give_back(workspace, turn)
            except OnGpuError:
                break
            except InvalidArgumentError:
                if self._follows:
                    await in_background(partial(self._has_moved_on, signature, deadline), deadline)
                if signature is self._signature:
                    raise
        on_gpu, answers = self._gpu_run(signature, inputs, signature.wanted(outputs)), []
        if on_gpu.can_stay_on_gpu:
            await in_background(lambda: answers.append(on_gpu.run_on_gpu(deadline)), deadline)
        if answers and answers[0]:
            return self._note_version(*answers[0])
        inputs, timeout = on_gpu.inputs_on_host(), deadline and seconds_left(deadline)
        return on_gpu.results_on_gpu(await self.run_async(inputs, outputs=outputs, timeout=timeout))

    def bind(self, shapes: Any = None, *, outputs: Iterable[str] | None = None) -> BoundCall:
        """A call with arrays in shared memory. `shapes` gives those that the model leaves open."""
        self._resilient.check_open()
        self._has_moved_on(self._signature, None)
        (signature, lender), inputs = self._calling, []
        for name, shape in signature.complete_shapes(shapes).items():
            dtype = signature.inputs[name].dtype
            if dtype.hasobject:
                raise InvalidArgumentError(
                    f"input {name!r} holds strings or a structure, and so has no fixed size; "
                    "use Model.run"
                )
            inputs.append(InputTensor(name, shape, byte_size(dtype, shape)))
        call = PlacedCall(signature.interface, inputs, signature.wanted(outputs))
        (workspace := lender.create()).pools.place(None, call)
        return BoundCall(workspace, signature, call)

    def reset(self, timeout: float | None = None) -> None:
        """Returns a stateful model to its first state. No earlier loss is reported after it."""
        self._resilient.reset(deadline_after(timeout))

    def close(self) -> None:
        """Releases the model and its bound calls, and ends calls that are running."""
        self._resilient.close()

    @property
    def _signature(self) -> ModelSignature:
        return self._calling[0]

    def _gpu_run(self, signature: ModelSignature, inputs: Any, wanted: tuple[str, ...]) -> "GpuRun":
        from .._calls.gpu_caller import GpuCaller  # Slow to import.
        from .gpu_run import GpuRun

        self._gpu_caller = self._gpu_caller or GpuCaller(self._resilient)
        return GpuRun(self._gpu_caller, signature, inputs, wanted)

    def _note_version(self, results: dict[str, Any], version: int) -> dict[str, Any]:
        if self._follows:
            self._thread.version = self._latest_version = version
        return results

    def _use(self, interface: Interface) -> None:
        inputs, outputs, is_stateful, *_ = interface
        self.inputs = tuple(spec for spec in inputs if not spec.optional)
        self.optional_inputs = tuple(spec for spec in inputs if spec.optional)
        """Initialisers that a call may override, state, and inputs of an optional type."""
        self.outputs = tuple(spec for spec in outputs if not spec.optional)
        self.optional_outputs = tuple(spec for spec in outputs if spec.optional)
        """State, which a call gets only if it asks."""
        of_name = prepared.options_of_name if (prepared := self._resilient.current) else {}
        max_batch = self._resilient.spec.engine["max_batch"] or of_name.get("max_batch", 1)
        at_once = 1 if is_stateful else calls_at_once(max_batch)
        create = partial(ArrayWorkspace, self._resilient, interface, self._config)
        lender = Lender(self._resilient, create, at_once, is_stateful)
        # One attribute, so that no call mixes those of two versions.
        self._calling = ModelSignature(interface), lender

    def _has_moved_on(self, signature: ModelSignature, deadline: int | None) -> bool:
        """Takes on the interface of its name's latest version. Returns whether that is another."""
        if self._follows:
            interface, lender = interface_of(self._resilient.latest(deadline)), self._calling[1]
            if not is_same_interface(interface, self._signature.interface):
                self._use(interface)
                lender.close_unused(lambda workspace: True)
        return signature is not self._signature

    def __getstate__(self) -> dict[str, Any]:
        self._resilient.check_open()
        return {
            "format": _PICKLE_FORMAT,
            "spec": self._resilient.spec.to_plain(self._resilient.files),
            "interface": wire.encode_interface(self._signature.interface).SerializeToString(),
            "stake": tuple(self._resilient.stake),
        }

    def __setstate__(self, state: dict[str, Any]) -> None:
        if state["format"] > _PICKLE_FORMAT:
            raise InvalidArgumentError("a later release of nnburst pickled this Model; upgrade")
        resilient = ResilientPreparedModel(LoadSpec.from_plain(state["spec"]).for_this_node())
        resilient.inherit(Stake(*state.get("stake", ())))
        Model.__init__(self, resilient, wire.parse_interface(state["interface"]))

    def __repr__(self) -> str:
        source = self._resilient.spec.source
        named = repr(str(source)) if isinstance(source, str) else f"of {len(source)} bytes"
        return f"<nnburst.Model {named}{', closed' if self._resilient.closed else ''}>"


def _again(names: Iterable[str]) -> Iterable[str]:
    """In a form that can be read twice, should the call start anew."""
    return names if isinstance(names, str) else tuple(names)
