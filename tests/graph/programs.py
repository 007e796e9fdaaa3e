"""Seeded random programs, which run on `ops` and on PyTorch alike."""

import random
from functools import partial

import numpy as np

import nativenn
from nativenn import ops
from nativenn._graph.trace import tracing

MOST_ELEMENTS = 600

UNARY = {
    "neg": (lambda x: -x, None),
    "abs": (abs, None),
    "square": (ops.square, lambda t, x: x * x),
    "cube": (lambda x: ops.sin(x) ** 3, lambda t, x: x.sin() ** 3),
    "exp": (lambda x: ops.exp(-abs(x)), lambda t, x: (-x.abs()).exp()),
    "log": (lambda x: ops.log(x * x + 1), lambda t, x: (x * x + 1).log()),
    "log1p": (lambda x: ops.log1p(x * x), lambda t, x: (x * x).log1p()),
    "sqrt": (lambda x: ops.sqrt(x * x + 0.5), lambda t, x: (x * x + 0.5).sqrt()),
    "power": (lambda x: (x * x + 0.5) ** -0.3 + (x * x + 1) ** -2, None),
    "clip": (lambda x: ops.clip(x, -0.4, 0.7), lambda t, x: x.clamp(-0.4, 0.7)),
    "gelu_tanh": (
        partial(ops.gelu, approximate="tanh"),
        lambda t, x: t.nn.functional.gelu(x, approximate="tanh"),
    ),
    "hard_swish": (ops.hard_swish, lambda t, x: x * (x + 3).clamp(0, 6) / 6),
    "hard_sigmoid": (ops.hard_sigmoid, lambda t, x: (x + 3).clamp(0, 6) / 6),
    "stopped": (lambda x: x * ops.stop_gradient(x), lambda t, x: x * x.detach()),
    **{
        name: (getattr(ops, name), partial(lambda name, t, x: getattr(t, name)(x), name))
        for name in ("sin", "cos", "erf", "tanh", "sigmoid", "relu")
    },
    **{
        name: (getattr(ops, name), partial(lambda n, t, x: getattr(t.nn.functional, n)(x), name))
        for name in ("leaky_relu", "elu", "gelu", "silu")
    },
    "softplus": (ops.softplus, lambda t, x: t.nn.functional.softplus(x, threshold=700)),
}
BINARY = {
    "add": (lambda a, b: a + b, None),
    "subtract": (lambda a, b: a - 0.5 * b, None),
    "multiply": (lambda a, b: a * b, None),
    "divide": (lambda a, b: a / (1 + b * b), None),
    "power": (
        lambda a, b: (1 + ops.sigmoid(a)) ** ops.sin(b),
        lambda t, a, b: (1 + a.sigmoid()) ** b.sin(),
    ),
    "maximum": (lambda a, b: ops.maximum(a, b + 0.1), lambda t, a, b: t.maximum(a, b + 0.1)),
    "minimum": (lambda a, b: ops.minimum(a, b + 0.1), lambda t, a, b: t.minimum(a, b + 0.1)),
    "where": (
        lambda a, b: ops.where((a > b + 0.1) | ~(b <= 0.3), a, b),
        lambda t, a, b: t.where((a > b + 0.1) | ~(b <= 0.3), a, b),
    ),
    "mask": (lambda a, b: a * ((b >= 0.2) & (a != 7)), None),
}


def _pair(table, rng):
    ours, theirs = table[rng.choice(list(table))]
    return ours, theirs or (lambda t, *xs: ours(*xs))


def _reduction(rng, x):
    axes = tuple(axis - rng.choice([0, x.ndim]) for axis in range(x.ndim) if rng.random() < 0.5)
    names = {"sum": "sum"}
    if x.size:
        names |= {"mean": "mean", "max": "amax", "min": "amin", "logsumexp": "logsumexp"}
        names |= {"var": "var"}
    name, keep = rng.choice(list(names)), rng.random() < 0.5
    if not axes:
        return ops.sum, lambda t, x: x.sum()
    options = {"correction": 0} if name == "var" else {}
    # Elements that are equal but for rounding would tie on one side only.
    apart = np.arange(x.size).reshape(x.shape) * 1e-3
    return (
        lambda x: getattr(ops, name)(x + apart, axes, keepdims=keep),
        lambda t, x: getattr(t, names[name])(x + t.tensor(apart), axes, keepdim=keep, **options),
    )


def _subscript(rng, shape):
    key, picked = [], False
    for length in shape:
        kind = rng.randrange(5)
        if kind == 0 and length:
            key.append(rng.randrange(-length, length))
        elif kind == 1 and length and not picked:
            picked, count = True, rng.choice([0, 1, 4])
            indices = np.array([rng.randrange(-length, length) for _ in range(count)], np.int64)
            key.append(indices.reshape(rng.choice([(count,), (1, count)])))
        else:
            limits = [rng.choice([None, None, rng.randint(-4, 4)]) for _ in range(2)]
            key.append(slice(*limits, rng.choice([None, 1, 2, -1, -2])))
        if rng.random() < 0.15:
            key.append(None)
    start = rng.randint(0, len(key))
    if rng.random() < 0.4:
        key[start : rng.randint(start, len(key))] = [...]
    return tuple(key)


def _like_numpy(ours, on_positions, x):
    """Pair a function that moves elements with PyTorch's gather of those that NumPy's moves."""
    positions = np.array(on_positions(np.arange(x.size).reshape(x.shape)))
    return ours, lambda t, x: x.reshape(-1)[t.tensor(positions)]


def _movement(rng, x):
    axes, key = rng.sample(range(x.ndim), x.ndim), _subscript(rng, x.shape)
    choices = [
        lambda m, x: m.transpose(x, axes),
        lambda m, x: m.expand_dims(x, -1).reshape(x.shape[::-1]),
        lambda m, x: m.squeeze(x),
        lambda m, x: m.broadcast_to(m.expand_dims(x, 0), (2, *x.shape)),
        lambda m, x: m.flip(x, tuple(axes[:2])),
        lambda m, x: m.stack([x, m.flip(x)], -1),
        *[lambda m, x: x[key]] * 4,
    ]
    if x.ndim:
        axis = axes[0]
        length = x.shape[axis]
        choices += [
            lambda m, x: m.swapaxes(x, axis, -1),
            lambda m, x: m.concat(m.split(x, [1, 2], axis)[::-2], axis),
        ]
        if x.size:
            shape = (*x.shape[:axis], 3, *(rng.choice([1, n]) for n in x.shape[axis + 1 :]))
            indices = np.random.default_rng(rng.randrange(99)).integers(-length, length, shape)
            mode = rng.choice(["edge", "reflect", "symmetric", "wrap"])
            choices += [
                lambda m, x: m.take(x, indices.ravel()[:3], axis),
                lambda m, x: m.take_along_axis(x, indices, axis),
                lambda m, x: m.pad(x, [(int(i == axis), 2 * (i == axis)) for i in axes], mode),
            ]
    move = rng.choice(choices)
    return _like_numpy(partial(move, ops), partial(move, _NumPy()), x)


class _NumPy:
    """NumPy, with the name ``concat`` in version 1 too."""

    def __getattr__(self, name):
        return getattr(np, {"concat": "concatenate"}.get(name, name))


def _along_an_axis(rng, x, second_order):
    axis = rng.randrange(-x.ndim, x.ndim)
    choices = [
        (lambda x: ops.cumsum(x, axis), lambda t, x: x.cumsum(axis)),
        (
            lambda x: ops.pad(x, [(0, 0)] * (x.ndim - 1) + [(1, 2)], constant_values=0.5),
            lambda t, x: t.nn.functional.pad(x, (1, 2), value=0.5),
        ),
        (
            lambda x: ops.tanh(x @ ops.swapaxes(x, -1, -min(x.ndim, 2))),
            lambda t, x: (x @ x.swapaxes(-1, -min(x.ndim, 2))).tanh(),
        ),
    ]
    if not second_order:
        choices += [
            (lambda x: ops.softmax(x, axis), lambda t, x: x.softmax(axis)),
            (lambda x: ops.log_softmax(x, axis), lambda t, x: x.log_softmax(axis)),
        ]
    return rng.choice(choices)


def _product(rng, a, b):
    if a.ndim and b.ndim == 2 and rng.random() < 0.5:
        return (
            lambda a, b: ops.relu(ops.linear(a, b, b.sum(1) + 0.1)),
            lambda t, a, b: t.nn.functional.linear(a, b, b.sum(1) + 0.1).relu(),
        )
    if rng.random() < 0.5:
        return (lambda a, b: ops.tanh(a.T @ b)), lambda t, a, b: (_reversed(a) @ b).tanh()
    return (lambda a, b: ops.tanh(a @ b)), lambda t, a, b: (a @ b).tanh()


def _reversed(t):
    return t.permute(tuple(range(t.ndim))[::-1])


class Program:
    """``steps`` operations on a few inputs, ending in a weighted sum of several values."""

    def __init__(self, seed, steps=25, second_order=False):
        rng, draw = random.Random(seed), np.random.default_rng(seed)
        lengths = [rng.choice([1, 2, 3, 3, 4, 5, 0 if seed % 4 == 0 else 2]) for _ in range(4)]
        shapes = [[rng.choice([n, n, n, 1]) for n in lengths[-rank:]] for rank in (1, 2, 3, 4)]
        self.inputs = [draw.normal(size=shape) for shape in [*shapes, ()]]
        self.steps, values = [], list(self.inputs)
        while len(self.steps) < steps:
            picks = [max(rng.choices(range(len(values)), k=2)), rng.randrange(len(values))]
            x, kind = values[picks[0]], rng.choice("uuubbbbrmmapp")
            try:
                if kind in "bp":
                    pair = _pair(BINARY, rng) if kind == "b" else _product(rng, x, values[picks[1]])
                elif kind == "a" and x.ndim:
                    pair = _along_an_axis(rng, x, second_order)
                else:
                    make = {"r": _reduction, "m": _movement}.get(kind)
                    pair = make(rng, x) if make else _pair(UNARY, rng)
                picks = picks[: 1 + (kind in "bp")]
                shape = _shape_of(pair[0], [values[i] for i in picks])
            except (ValueError, IndexError):
                continue  # the shapes do not fit
            if np.prod(shape) <= MOST_ELEMENTS and len(shape) <= 6:
                self.steps.append((pair, picks))
                values.append(np.empty(shape))
        ends = {len(values) - 1, *rng.sample(range(len(values)), steps // 3)}
        self.weights = {i: draw.normal(size=values[i].shape) for i in sorted(ends)}

    def ours(self, inputs):
        values = list(inputs)
        for (f, _), picks in self.steps:
            values.append(f(*(values[i] for i in picks)))
        return sum(ops.sum(ops.sin(values[i]) * w) for i, w in self.weights.items())

    def theirs(self, torch, inputs):
        values = list(inputs)
        for (_, f), picks in self.steps:
            values.append(f(torch, *(values[i] for i in picks)))
        return sum((values[i].sin() * torch.tensor(w)).sum() for i, w in self.weights.items())


def _shape_of(f, arrays):
    with tracing(np.dtype("float64"), nativenn.get_backend("numpy")) as trace:
        return f(*(trace.input(("x", i), a) for i, a in enumerate(arrays))).shape
