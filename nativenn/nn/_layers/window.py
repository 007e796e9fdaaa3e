"""What convolution and pooling layers share."""

from typing import Any, ClassVar

from nativenn._arguments import Shape, per_axis, plain
from nativenn.nn._layers.builtin import BuiltInLayer
from nativenn.traits.window import MAX_STEP, padding_pairs

_LAYOUTS = {1: "(C, L)", 2: "(C, H, W)", 3: "(C, D, H, W)"}


class WindowLayer(BuiltInLayer):
    """A layer that slides a window."""

    _axes: ClassVar[int]
    padding: Any

    def _check_window(self, **lowest: int) -> None:
        """Check ``padding``, and the named settings: an int or one per axis, with these minima."""
        op = type(self).__name__
        padding_pairs(op, self.padding, self._axes)
        for name, low in lowest.items():
            per_axis(op, name, getattr(self, name), self._axes, low, MAX_STEP)
        for name in ("padding", *lowest):
            object.__setattr__(self, name, plain(getattr(self, name)))

    def _check_layout(self, sample: Shape) -> None:
        """Require samples with channels and with this layer's number of spatial axes."""
        if len(sample) != self._axes + 1:
            raise ValueError(f"it needs {_LAYOUTS[self._axes]} after the batch axis")
