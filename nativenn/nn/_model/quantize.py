"""`quantize`: choosing a format for each weight from the way in which the network uses it."""

import math
from collections import defaultdict
from collections.abc import Callable, Collection, Iterable
from contextlib import suppress
from typing import Any, NamedTuple

import numpy as np

from nativenn._arguments import FLOAT32, Shape, choice, describe
from nativenn._graph.bodies import flattened
from nativenn._graph.node import INPUT, Graph, Node
from nativenn._graph.tensor import Tensor
from nativenn._graph.trace import current
from nativenn._graph.trees import flatten
from nativenn.nn._checkpoint.quantized import HalfTensor, StoredWeight
from nativenn.nn._layers.containers import LayerLike
from nativenn.nn._model.model import Model
from nativenn.nn._model.network import Network, Shapes
from nativenn.ops._conv import conv_op
from nativenn.ops._indexing import take_op
from nativenn.ops._passes.quantized import weight_behind
from nativenn.ops._products import linear_op, matmul_op
from nativenn.ops._quantized import Encoding
from nativenn.traits._formats import BLOCK, FORMATS
from nativenn.traits.channels_last import LANES, WINOGRAD_KERNELS

# Packing pads a weight to whole panels and blocks. It must still save a quarter of the bytes.
_LARGEST_SHARE = 0.75
# Narrow convolutions stay in float32, unless they have more than this share of the parameters.
_SPARED_SHARE = 0.03
_FEW_FILTERS, _FEW_CHANNELS = 32, 64
# What the free lengths of an imported graph are tried at.
_TRIAL_LENGTHS = (32, 224, 64, 448, 256, 512, 2, 1)


def quantize(model: Model, format: str = "int8", *, skip: Iterable[str] | str = ()) -> Model:
    """Return a float32 model like ``model``, whose large weights have fewer bits and are frozen.

    ``format`` is ``"int8"``, ``"int4"``, ``"bfloat16"`` or ``"float16"``. The layers and parameters
    that ``skip`` names stay as they are, and so do those that would gain nothing. It needs no data.
    """
    op = "quantize"
    if not isinstance(model, Model):
        raise TypeError(f"{op}: model must be an nn.Model, not {describe(model)}")
    choice(op, "format", format, tuple(FORMATS))
    if not isinstance(skip, Iterable):
        raise TypeError(f"{op}: skip must list names of layers, and not be {describe(skip)}")
    prefixes = (skip,) if isinstance(skip, str) else tuple(skip)
    store = model._store
    skipped = store.matching(op, prefixes) if prefixes else set()

    twin, layers, inputs = Model.__new__(Model), model._root.layer, model._inputs.given()
    twin._build(layers, inputs, model.backend, FLOAT32, store.seed, model.winograd)
    chosen = _encodings(twin._network, format)
    encodings = dict(store.packed) | {name: chosen[name] for name in chosen.keys() - skipped}

    def narrowed(name: str) -> StoredWeight:
        if store.packed.get(name) == encodings[name]:
            return store.packed.read(name)
        return StoredWeight.of(op, name, store.array(name), encodings[name])

    saved = model._describe(layers, inputs)
    twin._network.adapt(saved.get("adapters", {}))
    twin._restore(
        saved,
        lambda backend, name, tensor: backend.load(tensor, store.array(name)),
        encodings,
        narrowed,
    )
    return twin


def assemble(
    op: str,
    layers: LayerLike,
    input_shape: Any,
    read: Callable[[str], Any],
    format: str | None,
    *,
    backend: Any = "native",
    skip: Collection[str] = (),
) -> Model:
    """Return a float32 model whose tensors are read one at a time, and never all held in float32.

    ``read(name)`` returns an array or a `HalfTensor`. With a ``format``, the result is what
    `quantize` would make, but for the weights in ``skip``.
    """
    model = Model.__new__(Model)
    model._build(layers, input_shape, backend, FLOAT32, 0, True)
    declared = model._root.tensors()
    encodings = {}
    if format is not None:
        choice(op, "format", format, tuple(FORMATS))
        chosen = _encodings(model._network, format)
        encodings = {name: chosen[name] for name in chosen.keys() - skip}

    def checked(name: str) -> Any:
        w, shape = read(name), declared[name].shape
        if w.shape != shape:
            raise ValueError(f"{op}: {name!r} has shape {w.shape}, but the model needs {shape}")
        return w if isinstance(w, HalfTensor) else np.asarray(w)

    model._restore(
        {"passes": 0, "frozen": ()},
        lambda backend, name, tensor: backend.load(tensor, np.asarray(checked(name))),
        encodings,
        lambda name: StoredWeight.of(op, name, checked(name), encodings[name]),
    )
    return model


class _Use(NamedTuple):
    """One reading of a weight by a node that has a quantized kernel."""

    node: Node
    by_columns: bool


def _encodings(network: Network, format: str) -> dict[str, Encoding]:
    """Encode each weight that only such kernels read, and all along the same axis."""
    shapes = network.quantizable()
    graph, uses = traced_uses(network)
    layers = {use.node for each in uses.values() for use in each if use}
    last = _last_layers(graph, layers)
    is_language_model = _scores_its_tokens(layers, last)
    encodings = {}
    for name, each in uses.items():
        kernels = [use for use in each if use is not None]
        if name not in shapes or len(kernels) < len(each):
            continue
        if len({use.by_columns for use in kernels}) != 1:
            continue
        # No later layer averages out the errors of these.
        is_sensitive = any(use.node.op is take_op or use.node in last for use in kernels)
        own_format = "int8" if format == "int4" and is_sensitive else format
        by_filter = own_format == "int8" and not (is_language_model and len(shapes[name]) == 2)
        encoding = Encoding(own_format, shapes[name], kernels[0].by_columns, by_filter)
        if _gains(encoding):
            encodings[name] = encoding
    narrow = [name for name in encodings if all(_is_narrow(use.node) for use in uses[name] if use)]
    sizes = {name: math.prod(shape) for name, shape in shapes.items()}
    if sum(sizes[name] for name in narrow) <= _SPARED_SHARE * sum(sizes.values()):
        return {name: each for name, each in encodings.items() if name not in narrow}
    return encodings


def _is_narrow(node: Node) -> bool:
    """Say whether a layer is a convolution that may well be quicker in float32.

    Few filters do not repay the rounding of the input, and few channels lose to Winograd's method.
    """
    if node.op is not conv_op:
        return False
    (filters, channels, *_), window = node.inputs[1].shape, node.options["window"]
    is_plain = window.stride == window.dilation == (1, 1)
    has_winograd = node.options["winograd"] and is_plain and window.kernel in WINOGRAD_KERNELS
    return filters < _FEW_FILTERS or (has_winograd and channels <= _FEW_CHANNELS)


def _scores_its_tokens(layers: set[Node], last: set[Node]) -> bool:
    """Say whether a last layer has a result for each row of an embedding.

    Such a model has outlying channels, and with a scale for each filter it errs by half more.
    """
    vocabularies = {node.inputs[0].shape[0] for node in layers if node.op is take_op}
    return any(node.outputs[0].shape[-1] in vocabularies for node in last if node.op is not take_op)


def _gains(encoding: Encoding) -> bool:
    packed, scales = encoding.packed_shapes()
    size = math.prod(packed) + FLOAT32.itemsize * math.prod(scales or (0,))
    plain_size = FLOAT32.itemsize * math.prod(encoding.shape)
    return encoding.kernel_shape[-1] >= BLOCK and 0 < size <= _LARGEST_SHARE * plain_size


def _last_layers(graph: Graph, layers: set[Node]) -> set[Node]:
    """Return those of ``layers`` whose results reach none of the others."""
    feeding: set[Tensor] = set()
    for node in reversed(graph):
        if node in layers or not feeding.isdisjoint(node.outputs):
            feeding.update(node.reads())
    return {node for node in layers if feeding.isdisjoint(node.outputs)}


def traced_uses(network: Network) -> tuple[Graph, dict[str, list[_Use | None]]]:
    """Trace a prediction, at the first lengths that the network takes."""
    *others, last = dict.fromkeys(map(network.inputs.trial_shapes, _TRIAL_LENGTHS))
    for shapes in others:
        with suppress(ValueError, IndexError):
            return _uses_at(network, shapes)
    try:
        return _uses_at(network, last)
    except (ValueError, IndexError) as error:
        raise ValueError(
            "found no lengths at which this graph runs; put load_module's graph in an nn.Model "
            f"with an input_shape, and quantize or adapt that ({error})"
        ) from error


def _uses_at(network: Network, shapes: Shapes) -> tuple[Graph, dict[str, list[_Use | None]]]:
    """List the readings of each of the model's tensors, with ``None`` for any other kind."""
    uses: dict[str, list[_Use | None]] = defaultdict(list)

    def name_of(source: Node) -> str | None:
        group, name = source.options["port"] if source.op is INPUT else ("", "")
        return name if group == "tensor" else None

    with network.tracing(shapes) as traced:
        graph, needed = Graph(flattened(current().graph)), set(flatten(traced.output)[0])
        current().producers.update(graph.producers())
        for node in reversed(graph):
            if needed.isdisjoint(node.outputs):
                continue
            needed.update(node.reads())
            if weight_behind(node.outputs[0])[0] is not node:
                continue
            for place, t in enumerate(node.inputs):
                if t not in current().producers:  # It is absent, or a step's own.
                    continue
                source, transposed = weight_behind(t)
                name, by_columns = name_of(source), _by_columns(node, place, t.shape)
                if name is not None:
                    use = None if by_columns is None else _Use(node, by_columns != transposed)
                    uses[name].append(use)
    return graph, uses


def _by_columns(node: Node, place: int, shape: Shape) -> bool | None:
    """Say which way a quantized kernel would read this input of a node, if there is such a one."""
    if node.op is conv_op and place == 1:
        is_dense = node.options["groups"] == 1 and len(shape) <= 4 and shape[0] >= LANES
        return False if is_dense else None
    if len(shape) != 2:
        return None
    if node.op is matmul_op and place == 1:
        return not node.options["trans_b"]
    is_lookup = node.op is take_op and place == 0 and node.options["axis"] == 0
    return False if is_lookup or (node.op is linear_op and place == 1) else None
