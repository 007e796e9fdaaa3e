"""Arrays that NumPy made from a free length, as nodes: a table's start, a ramp or a triangle."""

from typing import Any

import numpy as np
from numpy.typing import NDArray

from nativenn._arguments import FLOAT64, INT64
from nativenn.onnx._export.varying import DIGITS, Varying, across, shape_across

_UNKNOWN = (
    "takes an array that NumPy made from it; make that with nativenn.ops from np.arange, or slice "
    "it from a longer one that is made once"
)


def varying_array(b: Any, arrays: Varying, dtype: np.dtype[Any]) -> str:
    """Let the `Builder` make such an array, which may repeat along its other axes."""
    shape = shape_across([array.shape for array in arrays.values])
    if not all(array.size for array in arrays.values):
        raise arrays.unexplained("takes an array that is empty at some lengths")
    table = _table(arrays, shape)
    if table is not None:
        return str(b("Slice", b.typed(table, dtype), [0] * len(shape), list(shape)))
    axes = [i for i in range(len(shape)) if not all(_repeats(a, i) for a in arrays.values)]
    others = [i for i in range(len(shape)) if i not in axes]
    key = tuple(0 if i in others else slice(None) for i in range(len(shape)))
    core = across(lambda array: array[key] if axes else array[key].item(), arrays)
    if type(core) is not Varying or not axes:
        name: str = b.typed(core, dtype)
    else:
        work = FLOAT64 if core.values[0].dtype.kind == "f" else INT64
        write = _ramp if len(axes) == 1 else _triangle
        name = b.cast(write(b, core, work), work, dtype)
    name = b("Unsqueeze", name, others) if others else name
    return b("Expand", name, list(shape)) if any(shape[i] != 1 for i in others) else name


def _table(arrays: Varying, shape: tuple[Any, ...]) -> Any:
    """Return the array that all are views of the start of, as long as it is along the free axes."""
    view = max(arrays.values, key=np.size)
    base = view.base
    if not isinstance(base, np.ndarray) or any(a.base is not base for a in arrays.values):
        return None
    lengths = dict(zip(base.strides, base.shape, strict=True))
    each = zip(shape, view.strides, strict=True)
    whole = [lengths.get(stride, 0) if type(n) is Varying else n for n, stride in each]
    layouts = {(a.ctypes.data, a.strides, a.dtype) for a in arrays.values}
    if layouts != {(base.ctypes.data, view.strides, base.dtype)} or not base.flags.c_contiguous:
        return None
    reach = sum((n - 1) * stride for n, stride in zip(whole, view.strides, strict=True))
    covers = all(length <= most for length, most in zip(view.shape, whole, strict=True))
    if not covers or min(view.strides) < 0 or reach >= base.nbytes:
        return None
    return np.lib.stride_tricks.as_strided(base, whole, view.strides)


def _repeats(array: NDArray[Any], axis: int) -> bool:
    return bool((array == array.take([0], axis)).all())


def _ramp(b: Any, lines: Varying, dtype: np.dtype[Any]) -> Any:
    def slope(line: NDArray[Any]) -> float:
        line = line if len(line) > 1 else max(lines.values, key=len)
        return (float(line[-1]) - float(line[0])) / (len(line) - 1)

    for line in lines.values:
        ramp = float(line[0]) + np.arange(len(line)) * slope(line)
        if not np.allclose(line, ramp, 0, DIGITS * abs(ramp).max() * (dtype.kind == "f")):
            raise lines.unexplained(_UNKNOWN)
    start, slopes = across(lambda line: line[0].item(), lines), list(map(slope, lines.values))
    name = b.cast(b.range(0, across(len, lines)), INT64, dtype)
    if not np.allclose(slopes, slopes[0], DIGITS, 0):  # as `np.linspace` makes it
        span = b.typed(across(lambda line: float(line[-1]) - float(line[0]), lines), dtype)
        gaps = b("Max", b("ReduceMax", name, keepdims=0), b.typed(1, dtype))
        name = b("Mul", name, b("Div", span, gaps))
    elif slopes[0] != 1:
        name = b("Mul", name, b.typed(slopes[0], dtype))
    return name if start == 0 else b("Add", name, b.typed(start, dtype))


def _triangle(b: Any, matrices: Varying, dtype: np.dtype[Any]) -> Any:
    """One value up to a diagonal and another above it, as in a causal mask."""
    largest = max(matrices.values, key=np.size)
    if largest.ndim != 2:
        raise matrices.unexplained(_UNKNOWN)
    below, above = largest[-1, 0].item(), largest[0, -1].item()
    rows, columns = shape_across([matrix.shape for matrix in matrices.values])
    offsets = np.arange(largest.shape[1]) - np.arange(len(largest))[:, None]
    last = int(offsets[largest == below].max(initial=-len(largest)))

    def fits(matrix: NDArray[Any], diagonal: int) -> bool:
        return np.array_equal(
            matrix, np.where(np.tri(len(matrix), matrix.shape[1], diagonal), below, above)
        )

    # The diagonal keeps its distance from the first corner, or from the last.
    for diagonal in last, across(lambda n, m: last + m - n - int(offsets[-1, -1]), rows, columns):
        if across(fits, matrices, diagonal) is True:
            limits = b.range(diagonal, across(int.__add__, diagonal, rows))
            lower = b("LessOrEqual", b.range(0, columns), b("Unsqueeze", limits, [1]))
            return b("Where", lower, b.typed(below, dtype), b.typed(above, dtype))
    raise matrices.unexplained(_UNKNOWN)
