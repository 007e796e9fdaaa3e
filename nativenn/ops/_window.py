"""What convolution and pooling share. Over lines, they run on images of height one."""

from dataclasses import dataclass
from typing import Any

from nativenn._arguments import Shape, plain
from nativenn._graph.layout import from_last, to_last
from nativenn._graph.tensor import Tensor
from nativenn.traits import Window
from nativenn.traits.window import resolve_window

_SETTINGS = ("kernel_size", "stride", "padding", "dilation", "ceil_mode")


@dataclass(frozen=True)
class Sliding:
    """A window, which a hook takes, with its settings, which a public method takes."""

    window: Window
    settings: tuple[tuple[str, Any], ...]

    @property
    def axes(self) -> int:
        """The number of spatial axes that the backend sees."""
        return len(self.window.kernel)

    def arguments(self, **tensors: Any) -> dict[str, Any]:
        """Return the arguments for `bind`, with these tensors as the backend takes them."""
        lifted = {name: lift(t) for name, t in tensors.items()}
        return {"window": self.window, **dict(self.settings), **lifted}

    def over_channels(self) -> "Sliding":
        """Return this pooling window for `as_volume`: one channel deep."""
        window = self.window
        kernel, stride = (*window.kernel, 1), (*window.stride, 1)
        given = kernel, stride, (*window.padding, (0, 0)), (*window.dilation, 1)
        settings = dict(self.settings) | dict(zip(_SETTINGS, given, strict=False))
        return Sliding(Window(*given), tuple(settings.items()))


def as_volume(x: Tensor) -> Any:
    """Return lines or images as volumes ``(N, 1, H, W, C)`` of one channel."""
    return to_last(x).reshape(x.shape[0], 1, *volume_size(x, x.shape[2:]))


def volume_size(x: Tensor, size: Shape) -> Shape:
    """Return the spatial lengths that `as_volume` gives, if those of ``x`` become ``size``."""
    return *(1, *size)[-2:], x.shape[1]


def from_volume(volume: Tensor, size: Shape) -> Any:
    """Undo `as_volume` for lines or images of ``size``."""
    return from_last(volume.reshape(volume.shape[0], *size, volume.shape[-1]))


def lift(t: Any) -> Any:
    """Return lines ``(N, C, L)`` as ``(N, C, 1, L)``, and other tensors as they are."""
    return t.reshape((*t.shape[:2], 1, t.shape[2])) if len(t.shape) == 3 else t


def reshaped(shape: Shape, **tensors: Any) -> dict[str, Any]:
    """Return tensors in this shape. Equal ones stay one object, as work in place requires."""
    views = {id(t): t.reshape(shape) for t in tensors.values() if t is not None}
    return {name: views.get(id(t)) for name, t in tensors.items()}


def spatial_shape(op: str, x: Tensor) -> Shape:
    """Return the lengths of a batch of lines, images or volumes."""
    if not 3 <= x.ndim <= 5:
        raise ValueError(
            f"{op}: x has shape {x.shape}, but must be (N, C, *spatial) with 1, 2 or 3 spatial axes"
        )
    return x.shape[2:]


def slide(
    op: str,
    spatial: Shape,
    kernel: Any,
    stride: Any,
    padding: Any,
    dilation: Any,
    ceil_mode: bool | None = None,
) -> tuple[Sliding, Shape]:
    """Return the window over ``spatial``, and the output's lengths. Pooling gives ``ceil_mode``."""
    pooling = {"ceil_mode": bool(ceil_mode), "pooling": ceil_mode is not None}
    window, size = resolve_window(op, spatial, kernel, stride, padding, dilation, **pooling)
    given = [plain(setting) for setting in (kernel, stride, padding, dilation)]
    if len(spatial) == 1:
        given = [_lifted(setting, unit) for setting, unit in zip(given, (1, 1, 0, 1), strict=True)]
        window, _ = resolve_window(op, (1, *spatial), *given, **pooling)
    return Sliding(window, tuple(zip(_SETTINGS, [*given, ceil_mode], strict=True))), size


def _lifted(setting: Any, unit: int) -> Any:
    if setting is None or isinstance(setting, str):
        return setting
    return unit, setting[0] if isinstance(setting, tuple) else setting
