"""`load` and `Model`."""

import copy
from collections import deque
from collections.abc import Iterable, Mapping
from typing import Any

from nnburst_shared import forking
from nnburst_shared.address import Address, chosen_path
from nnburst_shared.clock import deadline_after, seconds_left
from nnburst_shared.elements import byte_size
from nnburst_shared.errors import Error, InvalidArgumentError, MissedDeadlineError
from nnburst_shared.types import Array, TensorSpec
from nnburst_shared.weak_bag import WeakBag

from ._bound_call import BoundCall
from ._copying import CopyingLane
from ._lane import Lane
from ._link import Link, Recipe
from ._plan import Input, Plan
from ._signature import Signature
from .hal._closing import Closing
from .hal._sources import ModelSource, resolve

_MOST_IDLE_LANES = 64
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
    return Model(link, prepared.inputs, prepared.outputs)


class Model(Closing):
    """A model in the driver. It works from any thread, after fork(), and pickled."""

    def __init__(
        self, link: Link, inputs: tuple[TensorSpec, ...], outputs: tuple[TensorSpec, ...]
    ) -> None:
        self.inputs = tuple(spec for spec in inputs if not spec.optional)
        self.optional_inputs = tuple(spec for spec in inputs if spec.optional)
        """Initialisers that a call may override."""
        self.outputs = outputs
        self._link = link
        self._signature = Signature(inputs, outputs)
        self._idle: deque[CopyingLane] = deque(maxlen=_MOST_IDLE_LANES)
        self._lanes: WeakBag[Lane] = WeakBag()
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
            lane = CopyingLane(self._link, signature)
            self._lanes.add(lane)
        try:
            results = lane.run(feeds, wanted, deadline)
        except BaseException as error:
            if isinstance(error, Error) and not isinstance(error, MissedDeadlineError):
                self._idle.append(lane)
            else:
                lane.close()  # The worker may still be using its memory.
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
        """`run`, in a thread of the event loop's executor."""
        import asyncio  # Slow to import, and loaded already if this runs.

        deadline = deadline_after(timeout)
        return await asyncio.to_thread(
            lambda: self.run(inputs, outputs=outputs, timeout=deadline and seconds_left(deadline))
        )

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

    def _after_fork(self) -> None:
        self._idle.clear()

    def __reduce__(self) -> tuple[Any, ...]:
        self._link.check_open()
        return _unpickle, (self._link.recipe, tuple(self._signature.inputs.values()), self.outputs)

    def __repr__(self) -> str:
        source = self._link.recipe.source
        named = repr(str(source)) if isinstance(source, str) else f"of {len(source)} bytes"
        return f"<nnburst.Model {named}{', closed' if self._link.closed else ''}>"


def _unpickle(
    recipe: Recipe, inputs: tuple[TensorSpec, ...], outputs: tuple[TensorSpec, ...]
) -> Model:
    return Model(Link(recipe), inputs, outputs)
