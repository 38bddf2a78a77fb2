"""`load` and `Model`."""

import copy
from collections import deque
from collections.abc import Iterable, Mapping
from typing import Any

from nnburst_shared.contract.elements import byte_size
from nnburst_shared.contract.errors import Error, InvalidArgumentError, MissedDeadlineError
from nnburst_shared.contract.types import Array, Interface
from nnburst_shared.system import forking
from nnburst_shared.system.address import Address, chosen_path
from nnburst_shared.system.clock import deadline_after
from nnburst_shared.system.closing import Closing
from nnburst_shared.system.weak_bag import WeakBag

from .._calls.async_limiter import Turnstile
from .._calls.copying import CopyingLane
from .._calls.load_spec import Recipe
from .._calls.pending_call import Flight
from .._calls.placed_call import Input, Plan
from .._calls.resilient_model import Link
from .._calls.slot import Lane
from ..hal._sources import ModelSource, resolve
from .bound_call import BoundCall
from .signature import ModelSignature

_MOST_IDLE_LANES = 64
_LEAST_ASYNC_LANES = 16
_NO_INPUTS: Mapping[str, Any] = {}


def load(
    model: ModelSource,
    *,
    address: Address | None = None,
    device: str = "cpu",
    threads: int | None = None,
    options: Mapping[str, object] | None = None,
    signature: str | None = None,
    max_batch: int = 1,
    timeout: float | None = None,
    feature_level: int | None = None,
    transport: str = "channel",
) -> "Model":
    """Loads a model in the driver, or shares the copy that is already there.

    `model` is a path, a file's bytes, a hal.Model, or the name of a served model. With `address`
    or NNBURST_ADDRESS it connects there; otherwise it starts this environment's driver if need be.
    `threads` is for each execution, `options` are the engine's own, `timeout` is the seconds that
    loading may take, and `feature_level` is a ceiling. A `max_batch` above 1 is your word that rows
    are independent, and lets waiting requests of all clients run together.
    """
    deadline = deadline_after(timeout)
    engine = {
        "threads": threads,
        "options": copy.deepcopy(options),
        "signature": signature,
        "max_batch": max_batch,
    }
    link = Link(
        Recipe(resolve(model), chosen_path(address), device, feature_level, transport, engine)
    )
    try:
        prepared = link.prepared(deadline)
    except BaseException:
        link.close()
        raise
    return Model(link, Interface(prepared.inputs, prepared.outputs, prepared.is_stateful))


class Model(Closing):
    """A model in the driver. It works from any thread, after fork(), and pickled."""

    def __init__(self, link: Link, interface: Interface) -> None:
        inputs, outputs, is_stateful, *_ = self._interface = interface
        self.inputs = tuple(spec for spec in inputs if not spec.optional)
        self.optional_inputs = tuple(spec for spec in inputs if spec.optional)
        """Initialisers that a call may override."""
        self.outputs = outputs
        self._link = link
        self._signature = ModelSignature(inputs, outputs)
        self._idle: deque[CopyingLane] = deque(maxlen=_MOST_IDLE_LANES)
        self._lanes: WeakBag[Lane] = WeakBag()
        # Calls on a model with state run in the order in which they were made.
        at_once = min(max(_LEAST_ASYNC_LANES, link.recipe.engine["max_batch"]), _MOST_IDLE_LANES)
        self._turnstile = Turnstile(1 if is_stateful else at_once)
        forking.watch(self)

    def run(
        self,
        inputs: Any = _NO_INPUTS,
        *,
        outputs: Iterable[str] | None = None,
        timeout: float | None = None,
    ) -> dict[str, Array]:
        """Runs on a dict of inputs, or the only input, and returns arrays that the caller owns."""
        deadline = None if timeout is None else deadline_after(timeout)
        signature = self._signature
        feeds = signature.feeds(inputs)
        wanted = signature.all_outputs if outputs is None else signature.wanted(outputs)
        try:
            lane = self._idle.pop()
        except IndexError:
            lane = self._new_lane()
        try:
            lane.execute(plan := lane.stage(feeds, wanted), deadline)
            results = {}
            for name, view in plan.outputs.items():
                results[name] = view.copy()
        except BaseException as error:
            self._after_failure(lane, error)
            raise
        self._idle.append(lane)
        return results

    async def run_async(
        self,
        inputs: Any = _NO_INPUTS,
        *,
        outputs: Iterable[str] | None = None,
        timeout: float | None = None,
    ) -> dict[str, Array]:
        """`run`, waiting on the event loop. Cancelling it cancels the execution."""
        deadline = None if timeout is None else deadline_after(timeout)
        feeds, wanted = self._signature.feeds(inputs), self._signature.wanted(outputs)
        turnstile = await self._turnstile.enter(deadline)
        try:
            lane = self._idle.pop()
        except IndexError:
            lane = self._new_lane()
        try:
            plan = lane.stage(feeds, wanted)
            await Flight(lane, plan, deadline, is_awaited=True).wait_on_loop()
            results = {name: view.copy() for name, view in plan.outputs.items()}
            self._idle.append(lane)
            return results
        except BaseException as error:
            self._after_failure(lane, error)
            raise
        finally:
            turnstile.release()

    def bind(self, shapes: Any = None, *, outputs: Iterable[str] | None = None) -> BoundCall:
        """A call with arrays in shared memory. `shapes` gives those that the model leaves open."""
        self._link.check_open()
        signature, inputs = self._signature, []
        for name, shape in signature.complete_shapes(shapes).items():
            dtype = signature.inputs[name].dtype
            if dtype.hasobject:
                raise InvalidArgumentError(
                    f"input {name!r} holds strings, which have no fixed size; use Model.run"
                )
            inputs.append(Input(name, shape, byte_size(dtype, shape)))
        plan = Plan(signature, inputs, signature.wanted(outputs))
        lane = Lane(self._link, signature)
        self._lanes.add(lane)
        lane.add(None, plan)
        return BoundCall(lane, signature, plan)

    def reset(self, timeout: float | None = None) -> None:
        """Returns a stateful model to its first state. On another model it does nothing."""
        self._link.reset(deadline_after(timeout))

    def close(self) -> None:
        """Releases the model and its bound calls, and ends calls that are running."""
        self._link.close()
        self._idle.clear()
        for lane in self._lanes:
            lane.close()

    def _new_lane(self) -> CopyingLane:
        self._lanes.add(lane := CopyingLane(self._link, self._signature))
        return lane

    def _after_failure(self, lane: CopyingLane, error: BaseException) -> None:
        if isinstance(error, Error) and not isinstance(error, MissedDeadlineError):
            self._idle.append(lane)
        else:
            lane.close()  # The worker may still be using its memory.

    def _after_fork(self) -> None:
        self._idle.clear()

    def __reduce__(self) -> tuple[Any, ...]:
        self._link.check_open()
        return _unpickle, (self._link.recipe.for_pickling(self._link.files), self._interface)

    def __repr__(self) -> str:
        source = self._link.recipe.source
        named = repr(str(source)) if isinstance(source, str) else f"of {len(source)} bytes"
        return f"<nnburst.Model {named}{', closed' if self._link.closed else ''}>"


def _unpickle(recipe: Recipe, interface: Interface) -> Model:
    return Model(Link(recipe.on_arrival()), interface)
