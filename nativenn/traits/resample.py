"""Changing the spatial size of a tensor: by interpolation, or by padding and cropping."""

from abc import abstractmethod

from nativenn._arguments import FLOATS, Shape, choice, flag, numpy_type, per_axis, shape_of
from nativenn.traits._call import CheckedCall, Tensor
from nativenn.traits._kernel import Arguments, kernel
from nativenn.traits.backend import Backend, T, Unsupported
from nativenn.traits.window import PerAxis

MODES = ("nearest", "linear", "cubic", "lanczos3")


def _offsets(dst: Tensor, size: Shape, **_: object) -> Arguments:
    """An empty block reaches the hook with offsets of 0, from which a public call would copy."""
    return {} if all(size) else {"dst_offset": tuple(dst.shape[-2:])}


class Interpolate(Backend[T]):
    """Resampling of lines, images and volumes, axis by axis and without antialiasing.

    From length ``n`` to length ``m``, output ``o`` sits at ``c = o * (n - 1) / max(m - 1, 1)``
    with aligned corners, and otherwise at ``c = (o + 0.5) * n / m - 0.5``.

    - ``nearest`` takes index ``(o * n) // m``, whatever the alignment.
    - ``linear`` clamps ``c`` to ``[0, n - 1]`` and blends its two neighbours.
    - ``cubic`` weighs four taps by Keys' kernel with ``A = -0.75``, and clamps their indices.
    - ``lanczos3`` weighs six taps from ``floor(c) - 2`` by ``sinc(t) * sinc(t / 3)``, drops those
      outside the input, and divides by the sum of the remaining weights.
    """

    @kernel(from_hook=lambda out, **_: {"size": out.shape[2:]})
    def interpolate(
        self,
        x: T,
        size: PerAxis,
        *,
        mode: str = "nearest",
        align_corners: bool = False,
        out: T | None = None,
    ) -> T:
        """Return ``x``, of shape ``(N, C, *spatial)``, resampled to ``(N, C, *size)``."""
        call = CheckedCall(self, "interpolate", x=x)
        shape = interpolated_shape(call.op, x.shape, size)
        choice(call.op, "mode", mode, MODES)
        align_corners = flag(call.op, "align_corners", align_corners)
        out = call.output(out, shape)
        self._interpolate(out, call.input(x), mode, align_corners)
        return out

    @kernel(optional=True)
    def interpolate_backward(
        self,
        dy: T,
        input_shape: Shape,
        *,
        mode: str = "nearest",
        align_corners: bool = False,
        out: T | None = None,
    ) -> T:
        """Apply the exact adjoint of `interpolate`. ``out`` may have the other float type."""
        call = CheckedCall(self, "interpolate_backward", dy=dy)
        shape = shape_of(call.op, "input_shape", input_shape)
        _check_spatial(call.op, "dy", dy.shape)
        _check_spatial(call.op, "the input", shape)
        if len(shape) != len(dy.shape) or shape[:2] != dy.shape[:2]:
            raise call.error(
                f"input_shape is {shape} and dy has shape {dy.shape}, "
                "but they may differ only in their spatial lengths"
            )
        choice(call.op, "mode", mode, MODES)
        align_corners = flag(call.op, "align_corners", align_corners)
        dtype = None
        if out is not None:
            call.tensor("out", out)
            if numpy_type(out.dtype) in FLOATS:
                dtype = numpy_type(out.dtype)
        out = call.output(out, shape, dtype=dtype)
        self._interpolate_backward(out, call.input(dy), mode, align_corners)
        return out

    @abstractmethod
    def _interpolate(self, out: T, x: T, mode: str, align_corners: bool) -> None: ...

    def _interpolate_backward(self, out: T, dy: T, mode: str, align_corners: bool) -> None:
        """If ``out`` and ``dy`` differ in type, the work is done in float64."""
        raise Unsupported(f"{self.name} has no interpolate_backward")


class PaddingCopy2d(Backend[T]):
    """Copying a block between images of different sizes."""

    @kernel(from_hook=_offsets)
    def copy_with_padding2d(
        self, dst: T, src: T, dst_offset: PerAxis = (0, 0), src_offset: PerAxis = (0, 0)
    ) -> None:
        """Copy the largest block that fits both tensors from those corners of their last two axes.

        The rest of ``dst`` is left alone, so this pads or crops. Leading axes must be equal.
        """
        call = CheckedCall(self, "copy_with_padding2d", dst=dst, src=src)
        if min(len(dst.shape), len(src.shape)) < 2 or dst.shape[:-2] != src.shape[:-2]:
            raise call.error(
                f"dst has shape {dst.shape} and src has {src.shape}, but both must be (*, H, W) "
                "with equal leading axes"
            )
        to = per_axis(call.op, "dst_offset", dst_offset, 2, 0)
        start = per_axis(call.op, "src_offset", src_offset, 2, 0)
        size: Shape = tuple(min(dst.shape[i] - to[i], src.shape[i] - start[i]) for i in (-2, -1))
        if min(size) <= 0:
            to = start = size = (0, 0)
        call.writable("dst", dst)
        self._copy_with_padding2d(dst, call.input(src), to, start, size)

    @abstractmethod
    def _copy_with_padding2d(
        self, dst: T, src: T, dst_offset: Shape, src_offset: Shape, size: Shape
    ) -> None:
        """``size`` is the block's height and width; it lies inside both tensors."""


def interpolated_shape(op: str, x: Shape, size: PerAxis) -> Shape:
    """Return ``x`` with the spatial lengths ``size``."""
    _check_spatial(op, "x", x)
    return x[:2] + per_axis(op, "size", size, len(x) - 2, 1)


def _check_spatial(op: str, name: str, shape: Shape) -> None:
    if not 3 <= len(shape) <= 5 or 0 in shape[2:]:
        raise ValueError(
            f"{op}: {name} has shape {shape}, but must be (N, C, *spatial) with 1, 2 or 3 spatial "
            "axes, none of length 0"
        )
