"""What convolution and pooling share. Over lines, they run on images of height one."""

from nativenn._arguments import Shape
from nativenn._graph.lower import BackendTensor
from nativenn._graph.tensor import Tensor
from nativenn.traits import Window


def lift(t: BackendTensor) -> BackendTensor:
    """Return lines ``(N, C, L)`` as ``(N, C, 1, L)``, and other tensors as they are."""
    if len(t.shape) != 3:
        return t
    images: BackendTensor = t.reshape((*t.shape[:2], 1, t.shape[2]))
    return images


def with_residual(
    out: BackendTensor, residual: BackendTensor | None, shape: Shape
) -> tuple[BackendTensor, BackendTensor | None]:
    """Return both in this shape. If they are one object they stay so, as work in place requires."""
    view = out.reshape(shape)
    if residual is None:
        return view, None
    return view, view if residual is out else residual.reshape(shape)


def spatial_shape(op: str, x: Tensor) -> Shape:
    """Return the lengths of a batch of lines, images or volumes."""
    if not 3 <= x.ndim <= 5:
        raise ValueError(
            f"{op}: x has shape {x.shape}, but must be (N, C, *spatial) with 1, 2 or 3 spatial axes"
        )
    return x.shape[2:]


def over_images(window: Window) -> Window:
    """Return a window over lines as one over images of height one, and others as they are."""
    if len(window.kernel) != 1:
        return window
    return Window(
        kernel=(1, *window.kernel),
        stride=(1, *window.stride),
        padding=((0, 0), *window.padding),
        dilation=(1, *window.dilation),
    )
