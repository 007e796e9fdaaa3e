"""Pooling layers. The stride defaults to the kernel size."""

import math
from dataclasses import KW_ONLY, dataclass
from typing import TYPE_CHECKING, Any, ClassVar

from nativenn import traits
from nativenn._registry import get_backend
from nativenn.nn._layer import Layer, built_in
from nativenn.nn._window import WindowLayer
from nativenn.traits._values import Shape, flag
from nativenn.traits.window import Padding, PerAxis, resolve_window

if TYPE_CHECKING:
    from nativenn.nn._context import Context


@dataclass(frozen=True)
class _Pool(WindowLayer):
    kernel_size: PerAxis
    stride: PerAxis | None = None
    padding: Padding = 0
    _: KW_ONLY
    ceil_mode: bool = False

    _pattern: ClassVar[str]

    def __post_init__(self) -> None:
        self._settle("ceil_mode", flag)
        self._settle_window(kernel_size=1, **({} if self.stride is None else {"stride": 1}))

    def output_shape(self, input_shape: Shape) -> Shape:
        return self._output_shape(input_shape)

    def _output_shape(self, input_shape: Shape) -> Shape:
        op, spatial = type(self).__name__, self._spatial(input_shape)
        window = self.kernel_size, self.stride, self.padding, getattr(self, "dilation", 1)
        _, size = resolve_window(op, spatial, *window, ceil_mode=self.ceil_mode, pooling=True)
        return (input_shape[0], *size)

    def forward(self, ctx: "Context", x: Any) -> Any:
        ctx._kept = x
        out = ctx.empty((x.shape[0], *self._output_shape(x.shape[1:])))
        self._run(ctx.backend, "", self._lift(x), out=self._lift(out))
        return out

    def _run(self, backend: Any, suffix: str, *args: Any, out: Any = None) -> Any:
        method = self._op(backend, self._pattern + suffix)
        return method(*args, ceil_mode=self.ceil_mode, out=out, **self._options())

    def _options(self) -> dict[str, Any]:
        raise NotImplementedError


@dataclass(frozen=True, kw_only=True)
class MaxPool(_Pool):
    """Max pooling over any number of axes."""

    dilation: PerAxis = 1

    _pattern = "max_pool{}d"

    def __post_init__(self) -> None:
        super().__post_init__()
        self._settle_window(dilation=1)

    def backward_input(self, ctx: "Context", dy: Any) -> Any:
        x, dx = ctx._kept, ctx.empty(ctx._kept.shape)
        self._run(ctx.backend, "_backprop", self._lift(dy), self._lift(x), out=self._lift(dx))
        return dx

    def forward_with_indices(self, backend: Any, x: Any) -> tuple[Any, Any]:
        """Return a batch's maxima, and their flat positions within one unpadded channel."""
        backend = get_backend(backend)
        x = backend.asarray(x)
        try:
            shape = (*x.shape[:1], *self._output_shape(x.shape[1:]))
        except ValueError as error:
            raise ValueError(f"{type(self).__name__}: x has shape {x.shape}: {error}") from error
        y, indices = self._run(backend, "_with_indices", self._lift(x))
        return y.reshape(shape), indices.reshape(shape)

    def _options(self) -> dict[str, Any]:
        return self._geometry("kernel_size", "stride", "dilation")


@dataclass(frozen=True, kw_only=True)
class _AvgPool(_Pool):
    count_include_pad: bool = True

    _pattern = "avg_pool{}d"

    def __post_init__(self) -> None:
        super().__post_init__()
        self._settle("count_include_pad", flag)

    def backward_input(self, ctx: "Context", dy: Any) -> Any:
        dx = ctx.empty(ctx._kept.shape)
        out = self._lift(dx)
        self._run(ctx.backend, "_backprop", self._lift(dy), out.shape, out=out)
        return dx

    def _options(self) -> dict[str, Any]:
        geometry = self._geometry("kernel_size", "stride")
        return {**geometry, "count_include_pad": self.count_include_pad}


@built_in
class MaxPool1d(MaxPool):
    """The largest element of each window over lines. Padding never wins."""

    _axes = 1
    requires = (traits.MaxPool2d,)


@built_in
class MaxPool2d(MaxPool):
    """The largest element of each window over images. Padding never wins."""

    _axes = 2
    requires = (traits.MaxPool2d,)


@built_in
class MaxPool3d(MaxPool):
    """The largest element of each window over volumes. Padding never wins."""

    _axes = 3
    requires = (traits.MaxPool3d,)


@built_in
class AvgPool1d(_AvgPool):
    """The mean of each window over lines."""

    _axes = 1
    requires = (traits.AvgPool2d,)


@built_in
class AvgPool2d(_AvgPool):
    """The mean of each window over images."""

    _axes = 2
    requires = (traits.AvgPool2d,)


@built_in
class AvgPool3d(_AvgPool):
    """The mean of each window over volumes."""

    _axes = 3
    requires = (traits.AvgPool3d,)


@built_in
@dataclass(frozen=True)
class GlobalAvgPool(Layer):
    """Each channel's mean: ``(N, C, *spatial)`` becomes ``(N, C)``."""

    requires = (traits.AvgPool2d,)

    def output_shape(self, input_shape: Shape) -> Shape:
        if len(input_shape) < 2:
            raise ValueError("it needs (C, *spatial) after the batch axis")
        return input_shape[:1]

    def forward(self, ctx: "Context", x: Any) -> Any:
        ctx._kept = x.shape
        rows, out = _as_rows(x), ctx.empty(x.shape[:2])
        ctx.backend.avg_pool2d(rows, rows.shape[2:], out=_as_rows(out))
        return out

    def backward_input(self, ctx: "Context", dy: Any) -> Any:
        dx = ctx.empty(ctx._kept)
        rows = _as_rows(dx)
        ctx.backend.avg_pool2d_backprop(_as_rows(dy), rows.shape, rows.shape[2:], out=rows)
        return dx


def _as_rows(t: Any) -> Any:
    return t.reshape((*t.shape[:2], 1, math.prod(t.shape[2:])))
