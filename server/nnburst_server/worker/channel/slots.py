"""A burst's bound requests. The client names each by the number of its slot."""

from collections.abc import Callable

from nnburst_shared.channel import packed_shapes
from nnburst_shared.contract.errors import InvalidArgumentError
from nnburst_shared.contract.validation import check_invocation, reshape

from ..handling.handler import ClientState
from ..handling.request import Request, RequestSource
from ..loop.channel import NativeChannel

_MOST_VARIANTS = 256


class Slots:
    """Hold the burst's lock to change it. The C loop's copy, in `native`, follows each change."""

    def __init__(self) -> None:
        self.requests: dict[int, Request] = {}
        self.variants: dict[tuple[Request, bytes], Request] = {}
        """Requests with the shapes that reshaped calls have brought."""
        self.native: NativeChannel | None = None

    def set(self, slot: int, request: Request | None) -> None:
        if request:
            self.requests[slot] = request
        else:
            self.requests.pop(slot, None)
        if self.native:
            self.native.set_request(slot, request.native if request else None)

    def add_variant(self, template: Request, packed: bytes, variant: Request) -> None:
        if len(self.variants) >= _MOST_VARIANTS:
            del self.variants[next(iter(self.variants))]
        if template in self.requests.values():
            self.variants[template, packed] = variant

    def remove(self, is_affected: Callable[[Request], bool]) -> None:
        for slot, request in list(self.requests.items()):
            if is_affected(request):
                self.set(slot, None)
        self.variants = {
            key: variant
            for key, variant in self.variants.items()
            if not is_affected(key[0]) and not is_affected(variant)
        }

    def move_here(self, slot: int, encoded: bytes) -> Request | None:
        """Finds a request that the client sends again, as it does after a missed deadline.

        Binding it anew could take all of the next call's time as well.
        """
        for other, request in self.requests.copy().items():
            if request.encoded == encoded:
                self.set(other, None)
                self.set(slot, request)
                request.note_reply(None)
                return request
        self.set(slot, None)
        return None


def bind_variant(client: ClientState, template: Request, packed: bytes) -> Request:
    """Validates and binds a request with other shapes."""
    if template.uses_buffers:
        raise InvalidArgumentError("a request with driver buffers cannot be reshaped")
    try:
        shapes = packed_shapes.unpack_inputs(packed)
    except ValueError:
        raise InvalidArgumentError("the shapes are not whole ranks and extents") from None
    if shapes == [tensor.shape for tensor in template.checked.inputs]:
        return template
    interface = client.handler.interface
    invocation = reshape(interface, template.invocation, shapes)
    checked = check_invocation(interface, invocation)
    variant = client.bind(RequestSource(b"", invocation, checked, template.pools))
    variant.template = template
    return variant
