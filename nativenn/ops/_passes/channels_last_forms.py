"""How each operation runs with channels last, between two transposes.

An operation that is not here keeps channels first, and gets its input transposed back.
"""

from collections.abc import Callable
from typing import Any

from nativenn._arguments import FLOAT32
from nativenn._dispatch.owners import may_take_over
from nativenn._graph.node import Node, Operation
from nativenn._graph.tensor import Tensor
from nativenn._graph.trace import current
from nativenn.ops import _conv, _conv_nhwc, _indexing, _integer, _movement, _norm, _pool, _resample
from nativenn.ops._passes.layout import (
    from_last,
    from_volume,
    moved,
    moved_axis,
    to_last,
    to_volume,
    volume_size,
)
from nativenn.ops._passes.rewriter import Replacement, retrace
from nativenn.ops._products import bias_add, bias_grad
from nativenn.ops._reduction import REDUCTIONS
from nativenn.ops._table import FUNCTION_OPS, padded
from nativenn.traits import Window
from nativenn.traits._epilogue import NO_CLIP
from nativenn.traits.channels_last import WINOGRAD_KERNELS

Form = Callable[[Node], Replacement]

FORMS: dict[Operation, Form] = {}
"""For each operation, the function that traces a node's results so, or returns ``None``."""


def all_forms() -> dict[Operation, Form]:
    """Return `FORMS`, and those of the element-wise functions, of which some are defined later."""
    return FORMS | dict.fromkeys(FUNCTION_OPS.values(), _elementwise)


def _form_of(*ops: Operation) -> Callable[[Form], Form]:
    def enter(form: Form) -> Form:
        FORMS.update(dict.fromkeys(ops, form))
        return form

    return enter


@_form_of(_conv.conv_op)
def _convolution(node: Node) -> Replacement:
    x, w, bias = node.inputs
    options = {**_geometry(node, ""), "shape": moved(node.outputs[0].shape), "clip": NO_CLIP}
    return from_last(_conv_nhwc.conv_nhwc(None, to_last(x), w, bias, **options))


@_form_of(_conv.conv_transpose_op)
def _input_gradient(node: Node) -> Replacement:
    dy, w = node.inputs
    options = {**_geometry(node, "_backward_input"), "shape": moved(node.outputs[0].shape)}
    return from_last(_conv_nhwc.conv_transpose_nhwc(None, to_last(dy), w, **options))


@_form_of(_conv.conv_filter_grad)
def _filter_gradient(node: Node) -> Replacement:
    options = {**_geometry(node, "_backward_filter"), "shape": node.outputs[0].shape}
    return _conv_nhwc.conv_filter_grad_nhwc(*map(to_last, node.inputs), **options)


def _geometry(node: Node, which_pass: str) -> dict[str, Any]:
    """Return the options of a pass, with ``winograd`` left on only where it applies."""
    window, groups = node.options["window"], node.options["groups"]
    direct, fast = f"_conv2d_nhwc{which_pass}", f"_winograd_conv2d{which_pass}"
    winograd = (
        node.options["winograd"]
        and node.outputs[0].dtype == FLOAT32
        and groups == 1
        and window.stride == window.dilation == (1, 1)
        and window.kernel in WINOGRAD_KERNELS
        and may_take_over(current().backend, fast, direct)
    )
    return {"window": window, "groups": groups, "winograd": winograd}


@_form_of(_norm.batch_moments)
def _batch_moments(node: Node) -> Replacement:
    (x,) = node.inputs
    return _norm.batch_moments(to_last(x).reshape(-1, x.shape[1])) if x.size else None


@_form_of(_norm.batch_norm)
def _batch_norm(node: Node) -> Replacement:
    x, *vectors = node.inputs
    y = _norm.batch_norm_nhwc(None, to_last(x), *vectors, eps=node.options["eps"], clip=NO_CLIP)
    return from_last(y)


@_form_of(_norm.batch_norm_grad)
def _batch_norm_gradient(node: Node) -> Replacement:
    dy, x, *vectors = node.inputs
    dx, dweight, dbias = _norm.batch_norm_grad_nhwc(
        to_last(dy), None, to_last(x), *vectors, clip=NO_CLIP, **node.options
    )
    return from_last(dx), dweight, dbias


@_form_of(_pool.max_pool_op, _pool.max_pool_grad, _pool.avg_pool_op, _pool.avg_pool_grad)
def _pooling(node: Node) -> Replacement:
    """Pool images as volumes, with a window that is one channel deep."""
    x, window = node.inputs[-1], node.options["window"]
    if x.ndim > 4 or not x.size:
        return None
    kernel, stride, dilation = (*window.kernel, 1), (*window.stride, 1), (*window.dilation, 1)
    window = Window(kernel, stride, (*window.padding, (0, 0)), dilation)
    size = volume_size(x, node.options["size"])
    volume = retrace(node, *map(to_volume, node.inputs), size=size, window=window)
    return from_volume(volume, node.outputs[0].shape[2:])


@_form_of(_resample.interpolate_op, _resample.interpolate_grad)
def _interpolation(node: Node) -> Replacement:
    """Take the channels for one more axis. Other modes would spread a NaN along that."""
    (x,), size = node.inputs, node.options["size"]
    if x.ndim > 4 or not x.size or node.options["mode"] != "nearest":
        return None
    return from_volume(retrace(node, to_volume(x), size=volume_size(x, size)), size)


@_form_of(_resample.reframe)
def _padding(node: Node) -> Replacement:
    """Take each row of pixels for one row of numbers."""
    (x,) = node.inputs
    batch, channels, height, width = x.shape
    rows = to_last(x).reshape(batch, 1, height, width * channels)
    widened = {name: (down, across * channels) for name, (down, across) in node.options.items()}
    return from_last(retrace(node, rows, **widened).reshape(moved(node.outputs[0].shape)))


def _elementwise(node: Node) -> Replacement:
    shape = node.outputs[0].shape
    operands = [
        to_last(t.reshape(padded(t.shape, len(shape)))) if t.ndim else t for t in node.inputs
    ]
    options = {"shape": moved(shape)} if "shape" in node.options else {}
    return from_last(retrace(node, *operands, **options))


@_form_of(_integer.requantize)
def _requantize(node: Node) -> Replacement:
    return from_last(retrace(node, *map(to_last, node.inputs)))


@_form_of(_integer.dynamic_quantizer)
def _range(node: Node) -> Replacement:
    return retrace(node, to_last(node.inputs[0]))


@_form_of(bias_add)
def _bias(node: Node) -> Replacement:
    x, bias = node.inputs
    return from_last(bias_add(to_last(x), bias, axis=moved_axis(node.options["axis"], x)))


@_form_of(bias_grad)
def _bias_gradient(node: Node) -> Replacement:
    (dy,) = node.inputs
    return bias_grad(to_last(dy), axis=moved_axis(node.options["axis"], dy))


@_form_of(*REDUCTIONS)
def _reduction(node: Node) -> Replacement:
    (x,), axis = node.inputs, node.options["axis"]
    y = retrace(node, to_last(x), axis=moved_axis(axis, x))
    axes = list(moved(tuple(range(x.ndim))))
    if y.ndim < x.ndim:
        axes.remove(axis)
    return y.transpose([axes.index(each) for each in sorted(axes)])


@_form_of(_movement.reshape_op)
def _reshape(node: Node) -> Replacement:
    (x,), shape = node.inputs, node.outputs[0].shape
    if min(x.ndim, len(shape)) < 3 or x.shape[:2] != shape[:2]:
        return None
    return from_last(to_last(x).reshape(moved(shape)))


@_form_of(_movement.transpose_op)
def _transpose(node: Node) -> Replacement:
    """Tracing it again joins it to the transpose before it."""
    x: Tensor = node.inputs[0]
    return x.transpose(node.options["axes"])


@_form_of(_movement.concat_op)
def _concat(node: Node) -> Replacement:
    axis = moved_axis(node.options["axis"], node.outputs[0])
    return from_last(_movement.concat_op(*map(to_last, node.inputs), axis=axis))


@_form_of(_movement.split_op)
def _split(node: Node) -> Replacement:
    (x,), sizes = node.inputs, node.options["sizes"]
    parts = _movement.split_op(to_last(x), sizes=sizes, axis=moved_axis(node.options["axis"], x))
    return [from_last(part) for part in parts]


@_form_of(_indexing.slice_op, _indexing.place)
def _slice(node: Node) -> Replacement:
    options = {name: moved(per_axis) for name, per_axis in node.options.items()}
    return from_last(retrace(node, to_last(node.inputs[0]), **options))


@_form_of(_indexing.take_op, _indexing.take_grad)
def _take(node: Node) -> Replacement:
    x, indices = node.inputs
    if indices.ndim != 1:
        return None
    options: dict[str, object] = {"axis": moved_axis(node.options["axis"], x)}
    if node.op is _indexing.take_grad:
        options["shape"] = moved(node.options["shape"])
    return from_last(retrace(node, to_last(x), indices, **options))
