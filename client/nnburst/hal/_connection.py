"""Connecting to a driver."""

import os
from collections.abc import Mapping
from typing import Any

from nnburst_shared import __version__
from nnburst_shared.contract import wire
from nnburst_shared.contract.devices import device_name
from nnburst_shared.contract.errors import (
    DeadObjectError,
    DeviceUnavailableError,
    InvalidArgumentError,
)
from nnburst_shared.contract.handshake import different_releases
from nnburst_shared.contract.names import check_name
from nnburst_shared.contract.types import FEATURE_LEVELS
from nnburst_shared.objects.state_files import PackedState
from nnburst_shared.proto import hal_pb2 as pb
from nnburst_shared.system.address import Address, chosen_path, default_path
from nnburst_shared.system.clock import check_deadline
from nnburst_shared.system.closing import Closing

from . import _launch
from ._device import Device
from ._fence import Fence, new_fence
from ._session import ClientSession
from ._states import StateWriter
from ._weights import PackedWeights, checked_weights, shared_weights

# A model's weights that come as a state stay in memory, and others on disk.
_MOST_STATE_BYTES = 64 << 20


def connect(
    address: Address | None = None,
    feature_level: int | None = None,
    *,
    transport: str = "channel",
    deadline: int | None = None,
) -> "Connection":
    """Connects to the driver at `address` or NNBURST_ADDRESS.

    With neither, it uses this environment's own driver, and starts it if need be.
    `feature_level` is a ceiling. `transport` is what bursts use: "channel" or "grpc".
    """
    if feature_level is not None and feature_level not in FEATURE_LEVELS:
        raise InvalidArgumentError(f"feature_level must be 5, 6, 7 or 8, not {feature_level!r}")
    if transport not in ("channel", "grpc"):
        raise InvalidArgumentError(f"transport must be 'channel' or 'grpc', not {transport!r}")
    deadline = check_deadline(deadline)
    if path := chosen_path(address):
        try:
            session = ClientSession(path, deadline)
        except DeadObjectError:
            raise no_driver(path) from None
    else:
        session = _launch.open_session(path := default_path(), deadline)
    if session.driver_release != __version__:
        session.close()
        raise different_releases(__version__, session.driver_release, path)
    return Connection(session, feature_level or max(FEATURE_LEVELS), transport == "channel")


def no_driver(path: str) -> DeviceUnavailableError:
    if os.path.exists(path) and not os.access(path, os.W_OK):
        return DeviceUnavailableError(f"the driver at {path!r} admits only the user that runs it")
    return DeviceUnavailableError(f"no driver answers at {path!r}; `nnburst serve` starts one")


class Connection(Closing):
    """One client of a driver. Closing it, or dropping all its objects, releases what it holds."""

    def __init__(self, session: ClientSession, ceiling: int, uses_channel: bool) -> None:
        self.device_names = session.devices
        self._session = session
        self._ceiling = ceiling
        self._uses_channel = uses_channel
        self._writers: dict[str, StateWriter] = {}

    @property
    def is_alive(self) -> bool:
        """False once it is closed, or its daemon has gone."""
        return not self._session.lifeline.is_cut()

    @property
    def has_quick_updates(self) -> bool:
        """Whether it keeps something that makes a name's next update quicker."""
        return bool(self._writers)

    def device(self, name: str = "cpu", *, deadline: int | None = None) -> Device:
        """`name` is one of `device_names`, or an ONNX Runtime provider's full name."""
        if not isinstance(name, str):
            raise InvalidArgumentError(f"device must be one of {self.device_names}, not {name!r}")
        return Device(self._session, device_name(name), self._ceiling, self._uses_channel, deadline)

    def create_fence(self) -> Fence:
        """A pending fence, for this process or another to signal."""
        rpc = self._session.rpc
        return new_fence(
            self._session, lambda own: rpc.call("IFence/create", own, pb.FenceReply, None)
        )

    def update(self, name: str, weights: Mapping[str, Any], *, deadline: int | None = None) -> int:
        """Gives a name a version with these weights in place of its own, and returns its number."""
        name, deadline = check_name(name), check_deadline(deadline)
        if not isinstance(weights, Mapping) or not all(isinstance(key, str) for key in weights):
            raise InvalidArgumentError("the weights are a dict from their names to arrays")
        if not weights:
            raise InvalidArgumentError("an update needs at least one weight")

        def send(request: pb.UpdateRequest) -> pb.PublishReply:
            request.MergeFrom(pb.UpdateRequest(name=name, deadline_ns=deadline))
            request.session = self._session.secret
            return self._session.change("IDriver/update", request, deadline)

        if writer := self._writers.pop(name, None):
            reply = pb.PublishReply(is_object=writer.is_for_object, takes_state=True)
        else:
            question = pb.FindNameRequest(session=self._session.secret, name=name)
            reply = self._session.rpc.call("IDriver/findName", question, pb.PublishReply, deadline)
            writer = StateWriter()
        while not reply.version:
            arrays = {} if reply.is_object else checked_weights(weights)
            if reply.is_object:
                with writer.shared(PackedState(weights)) as state:
                    reply = send(pb.UpdateRequest(state=state, keys=map(wire.encode_text, weights)))
            elif reply.takes_state and sum(a.nbytes for a in arrays.values()) <= _MOST_STATE_BYTES:
                with writer.shared(packed := PackedWeights(arrays)) as state:
                    packed.request.state.CopyFrom(state)
                    reply = send(packed.request)
            else:  # A driver in another container cannot open the files.
                with shared_weights(arrays, not reply.needs_content) as request:
                    reply = send(request)
        if reply.spare:
            writer.spare, writer.is_for_object = reply.spare, reply.is_object
            self._writers[name] = writer
        return reply.version

    def unpublish(self, name: str) -> None:
        request = pb.UnpublishRequest(session=self._session.secret, name=check_name(name))
        self._session.rpc.call("IDriver/unpublish", request, pb.StatusReply, None)

    def close(self) -> None:
        self._session.close()
