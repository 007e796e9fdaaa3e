"""What convolution and pooling layers share."""

from typing import Any, ClassVar

from nativenn._arguments import Shape, per_axis, plain
from nativenn.nn._layers.base import TracedLayer
from nativenn.traits.window import MAX_STEP, padding_pairs

_LAYOUTS = {1: "(C, L)", 2: "(C, H, W)", 3: "(C, D, H, W)"}


class WindowLayer(TracedLayer):
    """A layer that slides a window."""

    _axes: ClassVar[int]
    padding: Any

    def _settle_window(self, **lowest: int) -> None:
        """Check ``padding``, and the settings that are an int or one int per axis."""
        op = type(self).__name__
        padding_pairs(op, self.padding, self._axes)
        for name, low in lowest.items():
            per_axis(op, name, getattr(self, name), self._axes, low, MAX_STEP)
        for name in ("padding", *lowest):
            object.__setattr__(self, name, plain(getattr(self, name)))

    def _spatial(self, input_shape: Shape) -> Shape:
        """Return a sample's spatial lengths."""
        if len(input_shape) != self._axes + 1:
            raise ValueError(f"it needs {_LAYOUTS[self._axes]} after the batch axis")
        return input_shape[1:]

    def _each(self, name: str) -> Shape:
        """Return a setting with one entry per axis."""
        return per_axis(type(self).__name__, name, getattr(self, name), self._axes, 0)

    def _settings(self, *names: str) -> dict[str, Any]:
        """Return ``stride``, ``padding`` and the named settings, as the keywords of `ops`."""
        return {name: getattr(self, name) for name in ("stride", "padding", *names)}
