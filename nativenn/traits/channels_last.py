"""Convolution of images ``(N, H, W, C)``. Plain filters are ``(C_out, C_in / groups, kh, kw)``."""

from abc import abstractmethod

from nativenn._arguments import Shape, integer, shape_of
from nativenn.traits._call import CheckedCall, Tensor
from nativenn.traits._convolution import (
    BoundHook,
    Convolution,
    count_backward_filter,
    count_backward_input,
    count_forward,
)
from nativenn.traits._epilogue import Clip, check_clip, check_epilogue, check_residual, given_clip
from nativenn.traits._kernel import Arguments, kernel
from nativenn.traits.backend import Backend, T, Unsupported
from nativenn.traits.window import Padding, PerAxis, Window

LANES = 16
"""How many filters lie side by side in the packed layout."""
WINOGRAD_KERNELS = (3, 3), (5, 5), (1, 3), (1, 5), (3, 1), (5, 1)


def _filters_and_clip(out: Tensor, w: Tensor, clip: Clip, **_: object) -> Arguments:
    return {"filters": out.shape[3] if len(w.shape) == 5 else None, "clip": given_clip(clip)}


def _columns_and_clip(out: Tensor, clip: Clip, **_: object) -> Arguments:
    return {"filters": out.shape[1], "clip": given_clip(clip)}


def _count_product(x: Tensor, filters: int, **_: object) -> int:
    return x.shape[0] * x.shape[1] * filters


class ChannelsLastConv(Backend[T]):
    """The three passes of `Conv2d`, with their contracts and bounds, for channels kept last."""

    @kernel()
    def pack_filters(self, w: T, *, out: T | None = None) -> T:
        """Return ``(ceil(C_out / 16), C_in / groups, kh, kw, 16)``, for use in many calls.

        Filter ``k`` is at ``[k // 16, :, :, :, k % 16]``, and the spare lanes are 0.
        """
        call = CheckedCall(self, "pack_filters", w=w)
        if len(w.shape) != 4:
            raise call.error(f"w has shape {w.shape}, but must be (C_out, C_in / groups, kh, kw)")
        out = call.output(out, packed_shape(w.shape))
        self._pack_filters(out, call.input(w))
        return out

    @kernel(optional=True, multiply_adds=_count_product, from_hook=_columns_and_clip)
    def packed_linear(
        self,
        x: T,
        w: T,
        *,
        filters: int,
        bias: T | None = None,
        residual: T | None = None,
        clip: Clip | None = None,
        out: T | None = None,
    ) -> T:
        """Return ``x @ w.T + bias + residual`` within ``clip``, for a matrix of ``filters`` rows.

        ``w`` is `pack_filters` of that matrix as ``(filters, terms, 1, 1)``.
        """
        call = CheckedCall(self, "packed_linear", x=x, w=w)
        if len(x.shape) != 2:
            raise call.error(f"x has shape {x.shape}, but must be (rows, terms)")
        (rows, terms), filters = x.shape, integer(call.op, "filters", filters)
        packed = packed_shape((filters, terms, 1, 1))
        call.shaped("w", w, packed, f"for filters={filters} and x of shape {x.shape}")
        check_epilogue(call, bias, None, filters)
        check_residual(call, residual, (rows, filters))
        clip = check_clip(call, clip)
        out = call.output(out, (rows, filters))
        bias, residual = call.optional_input(bias), call.optional_input(residual, in_place=True)
        self._packed_linear(out, call.input(x), call.input(w), bias, residual, clip)
        return out

    @kernel(multiply_adds=count_forward, from_hook=_filters_and_clip)
    def conv2d_nhwc(
        self,
        x: T,
        w: T,
        *,
        filters: int | None = None,
        bias: T | None = None,
        residual: T | None = None,
        clip: Clip | None = None,
        groups: int = 1,
        stride: PerAxis = 1,
        padding: Padding = 0,
        dilation: PerAxis = 1,
        out: T | None = None,
    ) -> T:
        """Correlate ``x`` with ``w``, add ``bias`` and ``residual``, and hold that within ``clip``.

        ``w`` is plain, or packed and then ``filters`` says how many it holds. Its spare lanes never
        reach a result. ``clip`` is ``(low, high)``, and keeps NaN.
        """
        conv = _ChannelsLast(self, "conv2d_nhwc", 2, groups, stride, padding, dilation)
        return conv.fused(self._conv2d_nhwc, out, x, w, filters, bias, residual, clip)

    @kernel(multiply_adds=count_backward_input)
    def conv2d_nhwc_backward_input(
        self,
        dy: T,
        w: T,
        input_shape: Shape,
        *,
        residual: T | None = None,
        groups: int = 1,
        stride: PerAxis = 1,
        padding: Padding = 0,
        dilation: PerAxis = 1,
        out: T | None = None,
    ) -> T:
        """Return the gradient of the input, plus ``residual``. ``w`` is plain."""
        conv = _ChannelsLast(self, "conv2d_nhwc", 2, groups, stride, padding, dilation)
        hook = self._conv2d_nhwc_backward_input
        return conv.fused_backward_input(hook, out, dy, w, input_shape, residual)

    @kernel(multiply_adds=count_backward_filter)
    def conv2d_nhwc_backward_filter(
        self,
        x: T,
        dy: T,
        filter_shape: Shape,
        *,
        groups: int = 1,
        stride: PerAxis = 1,
        padding: Padding = 0,
        dilation: PerAxis = 1,
        out: T | None = None,
    ) -> T:
        """Return the gradient of plain filters, summed over the batch."""
        conv = _ChannelsLast(self, "conv2d_nhwc", 2, groups, stride, padding, dilation)
        return conv.backward_filter(self._conv2d_nhwc_backward_filter, out, x, dy, filter_shape)

    @abstractmethod
    def _pack_filters(self, out: T, w: T) -> None: ...

    def _packed_linear(
        self, out: T, x: T, w: T, bias: T | None, residual: T | None, clip: Clip
    ) -> None:
        """``out`` may be ``residual``."""
        raise Unsupported(f"{self.name} has no packed_linear")

    @abstractmethod
    def _conv2d_nhwc(
        self,
        out: T,
        x: T,
        w: T,
        bias: T | None,
        residual: T | None,
        clip: Clip,
        window: Window,
        groups: int,
    ) -> None:
        """``w`` is packed if it has five axes, and ``out`` may be ``residual``.

        No clip comes as ``(-inf, inf)``.
        """

    @abstractmethod
    def _conv2d_nhwc_backward_input(
        self, out: T, dy: T, w: T, residual: T | None, window: Window, groups: int
    ) -> None:
        """``out`` may be ``residual``."""

    @abstractmethod
    def _conv2d_nhwc_backward_filter(
        self, out: T, x: T, dy: T, window: Window, groups: int
    ) -> None: ...


class Winograd(ChannelsLastConv[T]):
    """The passes of `ChannelsLastConv` at stride 1, under the wider bound of Winograd's method.

    The filters are 3x3 or 5x5, or one row or column of those. A backend may use the direct sum, or
    Winograd's algorithm with tiles of at most 4 outputs along each axis that has several taps. That
    rounds more, but never lets a pixel spoil a result that does not sum it: in float32 the error is
    at most 1e-4 of the result's own absolute terms, with each weight counted as the largest that
    the result has. In the filters' gradient, each factor counts as the largest of its pixel. NaN
    and infinities come out where the direct sum has them.
    """

    @kernel(multiply_adds=count_forward, from_hook=_filters_and_clip)
    def winograd_conv2d(
        self,
        x: T,
        w: T,
        *,
        filters: int | None = None,
        bias: T | None = None,
        residual: T | None = None,
        clip: Clip | None = None,
        padding: Padding = 0,
        out: T | None = None,
    ) -> T:
        """Return what `conv2d_nhwc` does."""
        conv, hook = _Winograd(self, padding), _one_group(self._winograd_conv2d)
        return conv.fused(hook, out, x, w, filters, bias, residual, clip)

    @kernel(multiply_adds=count_backward_input)
    def winograd_conv2d_backward_input(
        self,
        dy: T,
        w: T,
        input_shape: Shape,
        *,
        residual: T | None = None,
        padding: Padding = 0,
        out: T | None = None,
    ) -> T:
        """Return what `conv2d_nhwc_backward_input` does."""
        conv, hook = _Winograd(self, padding), _one_group(self._winograd_conv2d_backward_input)
        return conv.fused_backward_input(hook, out, dy, w, input_shape, residual)

    @kernel(multiply_adds=count_backward_filter)
    def winograd_conv2d_backward_filter(
        self, x: T, dy: T, filter_shape: Shape, *, padding: Padding = 0, out: T | None = None
    ) -> T:
        """Return what `conv2d_nhwc_backward_filter` does."""
        conv, hook = _Winograd(self, padding), _one_group(self._winograd_conv2d_backward_filter)
        return conv.backward_filter(hook, out, x, dy, filter_shape)

    @abstractmethod
    def _winograd_conv2d(
        self, out: T, x: T, w: T, bias: T | None, residual: T | None, clip: Clip, window: Window
    ) -> None:
        """The arguments come as they do to `_conv2d_nhwc`."""

    @abstractmethod
    def _winograd_conv2d_backward_input(
        self, out: T, dy: T, w: T, residual: T | None, window: Window
    ) -> None:
        """``out`` may be ``residual``."""

    @abstractmethod
    def _winograd_conv2d_backward_filter(self, out: T, x: T, dy: T, window: Window) -> None: ...


def packed_shape(w: Shape) -> Shape:
    """Return the shape that plain filters of shape ``w`` have once they are packed."""
    return -(-w[0] // LANES), *w[1:], LANES


class _ChannelsLast(Convolution[T]):
    def fused(
        self,
        hook: BoundHook,
        out: T | None,
        x: T,
        w: T,
        filters: int | None,
        bias: T | None,
        residual: T | None,
        clip: Clip | None,
    ) -> T:
        call = CheckedCall(self.backend, self.name, x=x, w=w)
        window, groups, shape = self.resolve(call, x.shape, _plain_shape(call, w.shape, filters))
        check_epilogue(call, bias, None, shape[3])
        check_residual(call, residual, shape)
        clip = check_clip(call, clip)
        out = call.output(out, shape)
        bias, residual = call.optional_input(bias), call.optional_input(residual, in_place=True)
        hook(out, call.input(x), call.input(w), bias, residual, clip, window, groups)
        return out

    def fused_backward_input(
        self, hook: BoundHook, out: T | None, dy: T, w: T, input_shape: Shape, residual: T | None
    ) -> T:
        call = CheckedCall(self.backend, f"{self.name}_backward_input", dy=dy, w=w)
        input_shape = shape_of(call.op, "input_shape", input_shape)
        window, groups = self.resolve_backward(call, input_shape, w.shape, dy)
        check_residual(call, residual, input_shape)
        out = call.output(out, input_shape)
        residual = call.optional_input(residual, in_place=True)
        hook(out, call.input(dy), call.input(w), residual, window, groups)
        return out

    def resolve(self, call: CheckedCall, x: Shape, w: Shape) -> tuple[Window, int, Shape]:
        if len(x) != 4:
            raise call.error(f"x has shape {x}, but must be (N, H, W, C)")
        window, groups, (n, k, *size) = super().resolve(call, (x[0], x[3], *x[1:3]), w)
        return window, groups, (n, *size, k)


class _Winograd(_ChannelsLast[T]):
    def __init__(self, backend: Backend[T], padding: Padding) -> None:
        super().__init__(backend, "winograd_conv2d", 2, 1, 1, padding, 1)

    def resolve(self, call: CheckedCall, x: Shape, w: Shape) -> tuple[Window, int, Shape]:
        if len(w) == 4 and w[2:] not in WINOGRAD_KERNELS:
            raise call.error(
                f"the filters are {w[2]}x{w[3]}, but must be 3x3 or 5x5, or a row or column of one"
            )
        return super().resolve(call, x, w)


def _one_group(hook: BoundHook) -> BoundHook:
    """Adapt a hook that lacks the last argument, ``groups``."""
    return lambda *arguments: hook(*arguments[:-1])


def _plain_shape(call: CheckedCall, w: Shape, filters: int | None) -> Shape:
    if filters is None:
        if len(w) == 5:
            raise call.error(f"w of shape {w} is packed, so filters must say how many it holds")
        return w
    plain = (integer(call.op, "filters", filters), *w[1:4])
    if len(w) not in (4, 5) or w not in (plain, packed_shape(plain)):
        raise call.error(
            f"w has shape {w}, but for filters={plain[0]} must be ({plain[0]}, C_in / groups, kh, "
            f"kw), or ({packed_shape(plain)[0]}, C_in / groups, kh, kw, {LANES}) if it is packed"
        )
    return plain
