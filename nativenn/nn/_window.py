"""What convolution and pooling layers share."""

from collections.abc import Callable
from typing import Any, ClassVar

from nativenn.nn._layer import Layer, plain
from nativenn.traits._values import Shape, per_axis
from nativenn.traits.window import MAX_STEP, padding_pairs

_LAYOUTS = {1: "(C, L)", 2: "(C, H, W)", 3: "(C, D, H, W)"}


class WindowLayer(Layer):
    """A layer that slides a window. Over lines, it runs on images of height one."""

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

    def _op(self, backend: Any, pattern: str) -> Callable[..., Any]:
        """Return the backend's method for this number of axes, such as ``conv{}d_forward``."""
        method: Callable[..., Any] = getattr(backend, pattern.format(max(self._axes, 2)))
        return method

    def _lift(self, t: Any) -> Any:
        """Return lines ``(N, C, L)`` as ``(N, C, 1, L)``, and other tensors as they are."""
        return t.reshape((*t.shape[:2], 1, t.shape[2])) if self._axes == 1 else t

    def _geometry(self, *names: str) -> dict[str, Any]:
        """Return ``padding`` and the named settings, as the backend's keywords."""
        geometry = {name: getattr(self, name) for name in ("padding", *names)}
        if self._axes == 1:
            for name, value in geometry.items():
                if value is not None and not isinstance(value, str):
                    along = value[0] if isinstance(value, tuple) else value
                    geometry[name] = (0 if name == "padding" else 1, along)
        return geometry
