"""Padding, strides and dilation of a window that slides over height and width."""

from typing import Any, NamedTuple

from nnburst_shared.contract.types import Shape
from nnburst_shared.graph.types import PaddingScheme

Pair = tuple[int, int]


class Window(NamedTuple):
    """Each pair is (height, width)."""

    size: Shape
    strides: Pair
    dilations: Pair
    scheme: int
    heads: Pair
    tails: Pair

    @classmethod
    def of(
        cls,
        size: Shape,
        *,
        stride_h: int,
        stride_w: int,
        dilation_h: int = 1,
        dilation_w: int = 1,
        scheme: int = 0,
        pad_top: int = 0,
        pad_left: int = 0,
        pad_bottom: int = 0,
        pad_right: int = 0,
    ) -> "Window":
        if min(*size, stride_h, stride_w, dilation_h, dilation_w) < 1:
            raise ValueError("a window's size, strides and dilations must be positive")
        if min(pad_top, pad_left, pad_bottom, pad_right) < 0:
            raise ValueError("padding cannot be negative")
        if scheme not in (0, *PaddingScheme):
            raise ValueError(f"{scheme} is no padding scheme")
        pads = (pad_top, pad_left), (pad_bottom, pad_right)
        return cls(size, (stride_h, stride_w), (dilation_h, dilation_w), scheme, *pads)

    def slide(self, image: Shape) -> tuple[Shape, dict[str, Any]]:
        """The output's height and width, and ONNX's attributes."""
        heads, tails = self._padding(image)
        tails = [max(0, tail) for tail in tails]
        output = tuple(
            (image[a] + heads[a] + tails[a] - self._reach(a)) // self.strides[a] + 1 for a in (0, 1)
        )
        if min(output) < 1:
            raise ValueError(f"a window of {self.size} does not fit in an image of {image}")
        dilations = {} if self.dilations == (1, 1) else {"dilations": self.dilations}
        return output, self._attributes(heads, tails) | dilations

    def spread(self, image: Shape, wanted: Shape) -> tuple[Shape, dict[str, Any]]:
        """The same for a transposed convolution, whose scheme is reckoned on its output."""
        heads, tails = self._padding(wanted)
        output = tuple(
            (image[a] - 1) * self.strides[a] + self.size[a] - heads[a] - tails[a] for a in (0, 1)
        )
        if min(output) < 1:
            raise ValueError(f"the padding leaves nothing of an image of {image}")
        attributes = self._attributes(heads, [max(0, tail) for tail in tails])
        return output, attributes | {"output_padding": [max(0, -tail) for tail in tails]}

    def _reach(self, axis: int) -> int:
        return (self.size[axis] - 1) * self.dilations[axis] + 1

    def _padding(self, image: Shape) -> tuple[list[int], list[int]]:
        """A tail is negative where the last window stops short of the edge."""
        if self.scheme != PaddingScheme.SAME:
            return list(self.heads), list(self.tails)
        totals = [
            (image[a] - 1) // self.strides[a] * self.strides[a] + self._reach(a) - image[a]
            for a in (0, 1)
        ]
        heads = [max(0, total) // 2 for total in totals]
        return heads, [total - head for total, head in zip(totals, heads, strict=True)]

    def _attributes(self, heads: list[int], tails: list[int]) -> dict[str, Any]:
        return {"kernel_shape": self.size, "strides": self.strides, "pads": heads + tails}
