"""Seeded, ordinary shapes of every operation that PyTorch has too, in search of cliffs.

    python -m benchmarks.sweep --ops max_pool batch_norm

A family draws one shape, and yields ``(operation, label, ours, theirs)`` for each of its
operations. Both sides allocate their results. PyTorch's backward passes run through autograd.
"""

import argparse
import math
import statistics
from collections import defaultdict
from functools import partial

import numpy as np
import torch
from torch.nn import functional

import nativenn
from benchmarks import report
from benchmarks.operations import NATIVE, label
from benchmarks.race import OURS, Row, assert_agree
from nativenn.bench import measure

CLIFF = 0.5
MOST_PRODUCTS = 3e8  # multiply-adds in a case
CHANNELS = (3, 8, 16, 24, 32, 64, 96, 128, 256, 512)
FEATURES = (4, 10, 32, 64, 100, 128, 256, 384, 768, 1000, 2048)
SIDES = {1: (100, 1000, 16000), 2: (2, 4, 7, 8, 13, 14, 28, 32, 56, 75, 112), 3: (4, 8, 16, 25)}


class Draw:
    stacked_elements = 2**18  # in the three tensors of a product of stacks

    def __init__(self, *seed):
        self.rng = np.random.default_rng(seed)

    def __call__(self, *shape):
        return self.rng.standard_normal(shape, "float32")

    def pick(self, *options):
        return options[self.rng.integers(len(options))]

    def shape(self, *choices):
        """Return a shape with one of each axis's choices, from 32 KB to 8 MB in all."""
        while True:
            shape = tuple(n for axis in choices for n in np.atleast_1d(self.pick(*axis)).tolist())
            if 2**13 <= math.prod(shape) <= 2**21:
                return shape

    def images(self, axes=2, least=1):
        sides = [(n,) * axes for n in SIDES[axes] if n >= least]
        return self.shape((1, 2, 8, 16, 64), CHANNELS, sides)

    def rows(self):
        return self.shape((8, 32, 64, 200, 1024, 4096, 20000), FEATURES)

    def tensor(self):
        """Return rows or images, and one of their axes."""
        x = self(*self.pick(self.rows, self.images)())
        return x, int(self.rng.integers(x.ndim))


def tensors(*arrays):
    return [torch.from_numpy(array).clone() for array in arrays]


def nhwc(array):
    return np.ascontiguousarray(array.transpose(0, 2, 3, 1))


def on_nhwc(function):
    """Return a function of NCHW images as one of NHWC ones, which PyTorch runs channels-last."""
    return lambda x, *others: function(x.permute(0, 3, 1, 2), *others).permute(0, 2, 3, 1)


def call(op, name, theirs, arrays, *args, **options):
    """Return the case of ``NATIVE.op(*arrays, *args, **options)`` and ``theirs(*arrays)``."""
    ours = partial(getattr(NATIVE, op), *arrays, *args, **options)
    return op, name, ours, partial(theirs, *tensors(*arrays))


def gradient(draw, theirs, arrays, wanted=None):
    """Return a ``dy``, and PyTorch's backward pass to the arrays with the ``wanted`` indices."""
    inputs = tensors(*arrays)
    leaves = [inputs[i].requires_grad_() for i in wanted or range(len(inputs))]
    y = theirs(*inputs)
    dy = draw(*y.shape)
    return dy, partial(torch.autograd.grad, y, leaves, *tensors(dy), retain_graph=True)


def backward(op, name, peer, *args, **options):
    return op, name, partial(getattr(NATIVE, op), *args, **options), peer


def products(draw):
    m, k, n = (draw.pick(1, *FEATURES) for _ in range(3))
    m = min(m, int(MOST_PRODUCTS / (k * n)))
    a, b, name = draw(m, k), draw(k, n), label((m, k, n))
    at, bt = a.T.copy(), b.T.copy()
    yield call("matmul", name, torch.mm, [a, b])
    yield call("matmul_nt", name, lambda a, b: a @ b.T, [a, bt])
    yield call("matmul_tn", name, lambda a, b: a.T @ b, [at, b])
    yield call("matmul_tt", name, lambda a, b: a.T @ b.T, [at, bt])
    bias = draw(n)
    yield call(
        "linear", name, partial(functional.linear, bias=tensors(bias)[0]), [a, bt], bias=bias
    )
    m, k, n = (draw.pick(1, 3, 4, 8, 16, 50, 64) for _ in range(3))
    stack = max(2, draw.stacked_elements // (m * k + k * n + m * n))
    yield call("matmul", label((stack, m, k, n)), torch.bmm, [draw(stack, m, k), draw(stack, k, n)])


def layer(draw, axes):
    """Return the shapes of a convolution's input and filters, and its options."""
    while True:
        kernel, stride = draw.pick(1, 3, 3, 3, 5, 7), draw.pick(1, 1, 2)
        shape, filters = draw.images(axes, kernel), draw.pick(*CHANNELS)
        groups = draw.pick(1, 1, 1, shape[1]) if kernel > 1 else 1
        w = (filters if groups == 1 else groups, shape[1] // groups, *[kernel] * axes)
        if math.prod((shape[0], *shape[2:], *w)) <= MOST_PRODUCTS * stride**axes:
            return shape, w, {"stride": stride, "padding": kernel // 2, "groups": groups}


def convolution_passes(draw, ops, theirs, x, w, options):
    name = f"{label(x.shape)} by {label(w.shape)}, stride {options.get('stride', 1)}"
    yield call(ops[0], name, theirs, [x, w], **options)
    dy, peer = gradient(draw, theirs, [x, w], [0])
    yield backward(ops[1], name, peer, dy, w, x.shape, **options)
    dy, peer = gradient(draw, theirs, [x, w], [1])
    yield backward(ops[2], name, peer, x, dy, w.shape, **options)


def convolutions(draw, axes):
    x, w, options = layer(draw, axes)
    ops = [f"conv{axes}d_{name}" for name in ("forward", "backward_input", "backward_filter")]
    theirs = partial(getattr(functional, f"conv{axes}d"), **options)
    return convolution_passes(draw, ops, theirs, draw(*x), draw(*w), options)


def channels_last_convolutions(draw, op):
    x, w, options = layer(draw, 2)
    if op == "winograd_conv2d":
        while w[-1] not in (3, 5) or options["stride"] * options["groups"] > 1:
            x, w, options = layer(draw, 2)
        options = {"padding": options["padding"]}
    if hasattr(NATIVE, op):
        ops = op, f"{op}_backward_input", f"{op}_backward_filter"
        theirs = on_nhwc(partial(functional.conv2d, **options))
        yield from convolution_passes(draw, ops, theirs, nhwc(draw(*x)), draw(*w), options)


def columns(draw):
    kernel, stride = draw.pick(2, 3), draw.pick(1, 2)
    x, options = draw(*draw.images(2, 7))[:8], {"kernel_size": kernel, "stride": stride}
    name, theirs = f"{label(x.shape)} k{kernel} s{stride}", partial(functional.unfold, **options)
    yield call("im2col", name, theirs, [x], **options)
    dy, peer = gradient(draw, theirs, [x])
    yield backward("col2im", name, peer, dy, x.shape, **options)


def pools(draw, axes, channels_last=False):
    x = draw(*draw.images(axes, 4))
    windows = [(2, 2, 0), (3, 2, 1), (3, 1, 1), (x.shape[-1], 1, 0)]
    if axes == 2 and x.size < 2**18:
        windows += [(5, 1, 2), (13, 1, 6)]
    window = draw.pick(*windows)
    options = dict(zip(("kernel_size", "stride", "padding"), window, strict=True))
    name = f"{label(x.shape)} k{window[0]} s{window[1]}" + (" NHWC" if channels_last else "")
    peers = [partial(getattr(functional, f"{k}_pool{axes}d"), **options) for k in ("max", "avg")]
    if channels_last:
        x, axes = nhwc(x)[:, None], 3
        options = {key: (n, n, int(key != "padding")) for key, n in options.items()}
        peers = [lambda x, f=f: on_nhwc(f)(x.squeeze(1)).unsqueeze(1) for f in peers]
    else:
        theirs = partial(peers[0], return_indices=True)
        yield call(f"max_pool{axes}d_with_indices", name, theirs, [x], **options)
    for kind, theirs in zip(("max", "avg"), peers, strict=True):
        yield call(f"{kind}_pool{axes}d", name, theirs, [x], **options)
    dy, peer = gradient(draw, peers[1], [x])
    yield backward(f"avg_pool{axes}d_backprop", name, peer, dy, x.shape, **options)

    # Autograd keeps the maxima's indices. Without them, each side has to find the maxima first.
    op, (dy, peer) = f"max_pool{axes}d_backprop", gradient(draw, peers[0], [x])
    if not channels_last:
        _, indices = getattr(NATIVE, f"max_pool{axes}d_with_indices")(x, **options)
        yield backward(op, name + " from indices", peer, dy, x, indices=indices, **options)
    leaf, above = tensors(x, dy)
    leaf.requires_grad_()
    yield backward(
        op, name, lambda: torch.autograd.grad(peers[0](leaf), leaf, above), dy, x, **options
    )


def interpolations(draw):
    axes, channels_last = draw.pick((1, False), (2, False), (2, False), (2, True), (3, False))
    mode = draw.pick("nearest", "linear", "cubic") if axes == 2 else draw.pick("nearest", "linear")
    x, factor = draw(*draw.images(axes, 4))[:8], draw.pick(2, 2, 0.5)
    size = tuple(int(n * factor) for n in x.shape[2:])
    name = f"{label(x.shape)} to {label(size)} {mode}" + (" NHWC" if channels_last else "")
    prefix = "" if mode == "nearest" else ("", "bi", "tri")[axes - 1]
    theirs = partial(functional.interpolate, size=size, mode=prefix + mode)
    if channels_last:
        x, size, flat = nhwc(x)[:, None], (*size, x.shape[1]), on_nhwc(theirs)
        theirs = lambda x: flat(x.squeeze(1)).unsqueeze(1)  # noqa: E731
    yield call("interpolate", name, theirs, [x], size, mode=mode)
    dy, peer = gradient(draw, theirs, [x])
    yield backward("interpolate_backward", name, peer, dy, x.shape, mode=mode)


def batch_norms(draw):
    x = draw(*draw.pick(draw.rows, draw.images, draw.images)())
    name, (weight, bias) = label(x.shape), draw(2, x.shape[1])
    mean, var = NATIVE.batch_moments(x)

    def statistics(x):
        return torch.batch_norm_update_stats(x, None, None, 0)

    def inference(x, *vectors):
        return functional.batch_norm(x, *vectors)

    def training(x, weight, bias):
        return functional.batch_norm(x, None, None, weight, bias, training=True)

    yield call("batch_moments", name, statistics, [x])
    forms = [("batch_norm", x, inference, training)]
    if x.ndim == 4:
        forms.append(("batch_norm_nhwc", nhwc(x), on_nhwc(inference), on_nhwc(training)))
    for op, x, fixed, trained in forms:
        yield call(op, name, fixed, [x, mean, var, weight, bias])
        dy, peer = gradient(draw, trained, [x, weight, bias])
        yield backward(f"{op}_backward", name, peer, dy, x, mean, var, weight)


def sample_norms(draw):
    rows, images = draw(*draw.rows()), draw(*draw.images())
    groups = math.gcd(images.shape[1], draw.pick(1, 8, 32))
    for op, x, count, args in [
        ("layer_norm", rows, 2, ()),
        ("rms_norm", rows, 1, ()),
        ("group_norm", images, 2, (groups,)),
    ]:
        vectors, over = list(draw(count, x.shape[1])), args or [x.shape[1:]]

        def theirs(x, *vectors, op=op, over=over):
            return getattr(functional, op)(x, *over, *vectors, eps=1e-5)

        yield call(op, label(x.shape), theirs, [x, *vectors], *args)
        dy, peer = gradient(draw, theirs, [x, *vectors])
        yield backward(f"{op}_backward", label(x.shape), peer, dy, x, vectors[0], *args)


def activations(draw):
    x, axis = draw.tensor()
    for op in ("relu", "sigmoid", "tanh", "softmax", "log_softmax"):
        options = {"axis": axis} if "softmax" in op else {}
        name = label(x.shape) + (f" axis {axis}" if options else "")
        theirs = partial(getattr(torch, op), **{"dim": axis} if options else {})
        yield call(op, name, theirs, [x], **options)
        dy, peer = gradient(draw, theirs, [x])
        yield backward(f"{op}_grad", name, peer, getattr(NATIVE, op)(x, **options), dy, **options)


def functions(draw):
    """Each element-wise function. Second operands are broadcast along some axes."""
    x = np.abs(draw.tensor()[0]) + 0.1
    other = draw(*(draw.pick(1, n) for n in x.shape))
    other[other == 0] = 1  # a few in a million draws are, and it is a divisor
    unary = "negative abs sign sqrt exp expm1 log log1p sin cos erf gelu"
    binary = "add subtract multiply divide power maximum minimum"
    renamed = {"power": torch.pow, "gelu": functional.gelu}
    for names, arrays in (unary, [x]), (binary, [x, other]):
        for function in draw.rng.choice(names.split(), 3, replace=False).tolist():
            name = f"{function} of {' and '.join(label(a.shape) for a in arrays)}"
            theirs = partial(renamed.get(function) or getattr(torch, function), *tensors(*arrays))
            yield "elementwise", name, partial(NATIVE.elementwise, function, arrays), theirs


def updates(draw):
    """Operations in place. Their factors keep the values ordinary however often they run."""
    x, axis = draw.tensor()
    signs, bias, name = np.sign(draw(*x.shape)), draw(x.shape[axis]), label(x.shape)
    column = (-1, *[1] * (x.ndim - axis - 1))
    for op, theirs, arrays, options in [
        ("add", torch.Tensor.add_, [signs], {}),
        ("mul", torch.Tensor.mul_, [signs], {}),
        ("copy", torch.Tensor.copy_, [signs], {}),
        ("maximum", torch.Tensor.clamp_min_, [signs], {}),
        ("scale", lambda x: x.mul_(-1), [], {"factor": -1}),
        ("fill_scalar", lambda x: x.fill_(2), [], {"value": 2}),
        ("axpy", lambda x, a: x.add_(a, alpha=2), [], {"scale": 2, "a": signs}),
        ("bias_add", lambda x, bias: x.add_(bias.view(column)), [bias], {"axis": axis}),
    ]:
        operands = tensors(x, signs) if "a" in options else tensors(x, *arrays)
        title = f"{name} axis {axis}" if "axis" in options else name
        ours = partial(updated, getattr(NATIVE, op), x.copy(), *arrays, **options)
        yield op, title, ours, partial(theirs, *operands)
    for op, optimizer, states, options in [
        ("sgd_step", torch.optim.SGD, 1, {"momentum": 0.9}),
        ("adam_step", torch.optim.Adam, 2, {}),
    ]:
        weights, grad = tensors(x, signs)
        weights.grad = grad
        step = optimizer([weights], lr=0.01, fused=True, **options).step
        state = [np.zeros_like(x) for _ in range(states)]
        ours = partial(getattr(NATIVE, op), lr=0.01, **options or {"step": 1})
        theirs = partial(updated, lambda _, step=step: step(), weights)
        yield op, name, partial(updated, ours, x.copy(), signs, *state), theirs


def updated(function, dst, *args, **options):
    function(dst, *args, **options)
    return dst


def reductions(draw):
    x, axis = draw.tensor()
    name, others = f"{label(x.shape)} axis {axis}", [i for i in range(x.ndim) if i != axis]
    for op, theirs in [
        ("reduce_sum", torch.sum),
        ("reduce_max", torch.amax),
        ("reduce_min", torch.amin),
        ("argmax", torch.argmax),
        ("cumsum", torch.cumsum),
    ]:
        yield call(op, name, partial(theirs, dim=axis), [x], axis=axis)
    yield call("bias_grad", name, partial(torch.sum, dim=others), [x], axis=axis)


def losses(draw):
    x = draw(*draw.rows())
    labels, name = draw.rng.integers(x.shape[1], size=len(x)), label(x.shape)
    yield call("cross_entropy", name, functional.cross_entropy, [x, labels])
    yield call("mse", name, functional.mse_loss, [x, draw(*x.shape)])
    yield call("sub", name, torch.sub, [x, draw(*x.shape)])


def movements(draw):
    x, axis = draw.tensor()
    name, n = f"{label(x.shape)} axis {axis}", x.shape[axis]
    for axes in [(1, 0)] if x.ndim == 2 else [(0, 2, 3, 1), (0, 3, 1, 2), (0, 2, 1, 3)]:
        source = nhwc(x) if axes == (0, 3, 1, 2) else x
        theirs = partial(torch.permute_copy, dims=axes)
        yield call("transpose", f"{label(source.shape)} to {axes}", theirs, [source], axes)
    pair = [x, draw(*x.shape)]
    theirs = partial(torch.cat, tensors(*pair), axis)
    yield "concat", name, partial(NATIVE.concat, pair, axis=axis), theirs
    if n > 1:
        sizes = [n // 2, n - n // 2]
        theirs = partial(torch.split_with_sizes_copy, split_sizes=sizes, dim=axis)
        yield call("split", name, theirs, [x], sizes, axis=axis)
    indices = draw.rng.integers(n, size=n)
    theirs = partial(torch.index_select, dim=axis, index=tensors(indices)[0])
    yield call("take", name, theirs, [x], indices, axis=axis)
    dy, peer = gradient(draw, theirs, [x])
    yield backward("take_backward", name, peer, dy, indices, x.shape, axis=axis)
    theirs = partial(torch.slice_copy, dim=axis, step=2)
    dy, peer = gradient(draw, theirs, [x])
    cut = (0,) * x.ndim, tuple(1 + (i == axis) for i in range(x.ndim))
    yield call("strided_slice", name, theirs, [x], dy.shape, *cut)
    yield backward("strided_slice_backward", name, peer, dy, x.shape, *cut)


def attentions(draw):
    shape = draw.shape((1, 4, 16), (1, 4, 12), (8, 17, 64, 197), (16, 32, 64))
    qkv, causal = list(draw(3, *shape)), draw.pick(False, True)
    name = label(shape) + (" causal" if causal else "")
    theirs = partial(functional.scaled_dot_product_attention, is_causal=causal)
    yield call("attention", name, theirs, qkv, causal=causal)
    dy, peer = gradient(draw, theirs, qkv)
    results = NATIVE.attention(*qkv, causal=causal)
    yield backward("attention_backward", name, peer, dy, *qkv, *results, causal=causal)


def recurrences(draw):
    """PyTorch's layers include the product with the input, so ours do too."""
    steps, batch, size = shape = draw.shape((10, 32, 100), (1, 8, 32), (32, 64, 100, 256))
    x, h = draw(*shape), np.zeros((batch, size), "float32")
    for op, module in ("lstm", torch.nn.LSTM), ("gru", torch.nn.GRU):
        theirs = module(size, size, bias=False).requires_grad_(False)
        first, weight = (p.numpy() for p in theirs.parameters())
        rest = (h, h) if op == "lstm" else (np.zeros(3 * size, "float32"), h)

        def ours(op=op, first=first, weight=weight, rest=rest):
            gates = NATIVE.linear(x.reshape(-1, size), first).reshape(steps, batch, -1)
            return getattr(NATIVE, op)(gates, weight, *rest)[0]

        yield op, label(shape), ours, partial(theirs, *tensors(x))


# Each family, and how many shapes it draws.
FAMILIES = [
    (products, 8),
    (partial(convolutions, axes=2), 10),
    (partial(convolutions, axes=3), 3),
    (partial(channels_last_convolutions, op="conv2d_nhwc"), 10),
    (partial(channels_last_convolutions, op="winograd_conv2d"), 5),
    (columns, 3),
    (partial(pools, axes=2), 8),
    (partial(pools, axes=3), 3),
    (partial(pools, axes=2, channels_last=True), 8),
    (interpolations, 12),
    (batch_norms, 8),
    (sample_norms, 4),
    (activations, 4),
    (functions, 4),
    (updates, 2),
    (reductions, 6),
    (losses, 3),
    (movements, 5),
    (attentions, 4),
    (recurrences, 3),
]


def cases(ops=("",), seed=0, families=FAMILIES, draw=Draw):
    """Yield the cases of the operations whose names start with one of ``ops``, once they agree."""
    torch.manual_seed(seed)
    for index, (family, count) in enumerate(families):
        for turn in range(count):
            for op, name, ours, theirs in family(draw(seed, index, turn)):
                if op.startswith(tuple(ops)):
                    # Either side may return more, such as statistics for a backward pass.
                    for got, want in zip(results(ours), results(theirs), strict=False):
                        if want.any():  # an error has no scale otherwise
                            assert_agree(f"{op} of {name}", got, want)
                    yield op, name, ours, theirs


def results(function):
    returned = function()
    return returned if isinstance(returned, tuple | list) else [returned]


def figures(rounds, ops=("",), seed=0):
    """Print each operation's ratios and each cliff, and return the lowest ratio of all."""
    rows = defaultdict(list)
    for op, name, ours, theirs in cases(ops, seed):
        sides = {OURS: ours, "PyTorch": theirs}
        timings = measure(sides, rounds=min(rounds, 3), seconds=0.005, pause=0.015)
        rows[op].append(Row(f"`{op}` of {name}", timings.pop(OURS), timings))
    print(report.heading("Sweep", "Operation", "Cases", "Geometric mean", "Lowest"))
    for op, own in sorted(rows.items()):
        ratios = [row.ratio() for row in own]
        mean = statistics.geometric_mean(ratios)
        print(report.line(f"`{op}`", str(len(own)), f"{mean:.2f}", f"{min(ratios):.2f}"))
    everything = [row for own in rows.values() for row in own]
    if cliffs := [row for row in everything if row.ratio() < CLIFF]:
        print(report.heading("Over twice as slow as PyTorch", *report.ROW_COLUMNS))
        print(*map(report.row_line, cliffs), sep="\n")
    return report.spread_of("Sweep", everything, None, CLIFF) if everything else []


def main():
    parser = argparse.ArgumentParser(
        prog="python -m benchmarks.sweep", description=__doc__.splitlines()[0]
    )
    parser.add_argument("--ops", nargs="+", default=[""], help="operations, or starts of names")
    parser.add_argument("--threads", type=int, default=2, help="for both sides (default: 2)")
    parser.add_argument("--seed", type=int, default=0, help="of the shapes (default: 0)")
    args = parser.parse_args()
    nativenn.set_num_threads(args.threads)
    torch.set_num_threads(args.threads)
    if not figures(3, args.ops, args.seed):
        parser.error(f"no operation's name starts with any of {args.ops}")


if __name__ == "__main__":
    main()
