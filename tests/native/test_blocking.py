"""Random shapes, large enough to be cut into blocks, patches and tasks, on every instruction set.

The inputs are small integers, so every sum is exact and the comparison can be too.
"""

from functools import partial

import numpy as np
import pytest
from numpy.testing import assert_array_equal

import nativenn
from nativenn.backends.native import NativeBackend
from nativenn.traits._formats import FORMATS, pack_integers, pack_weight, quantize_weight
from tests.bounds import assert_rounded

USABLE = NativeBackend().info()["usable instruction sets"].split(", ")
ORACLE = nativenn.get_backend("numpy")

# A build with sanitizers is several times slower.
SEEDS = (0, 5, 7, 10) if "avx512_tiles" in USABLE else range(12)

MANY_THREADS = (4, 12, 16, 64)

pytestmark = pytest.mark.parametrize("seed", SEEDS)


@pytest.fixture
def agree(seed):
    """Assert that a call gives the oracle's result, whatever the instruction set and threads."""

    def compare(op, *args, threads=(1, 2, 3, 5), **kwargs):
        # Winograd's transforms leave fractions, which are far too small to hide a wrong term.
        settled = np.rint if op.startswith("winograd") else lambda result: result
        expected = settled(getattr(ORACLE, op)(*args, **kwargs))
        for i, isa in enumerate(USABLE):
            backend = NativeBackend(isa=isa, threads=threads[(seed + i) % 4])
            several = isinstance(expected, tuple)
            out = tuple(np.full_like(t, 99) for t in (expected if several else [expected]))
            result = getattr(backend, op)(*args, **kwargs, out=out if several else out[0])
            if not np.array_equal(settled(result), expected):  # The message is slow to make.
                shapes = [getattr(a, "shape", a) for a in args]
                assert_array_equal(settled(result), expected, f"{op} on {isa}: {shapes} {kwargs}")
        return expected

    return compare


def integers(rng, dtype, *shape):
    return rng.integers(-3, 4, shape).astype(dtype)


def length(rng, most):
    """A length whose order of magnitude is uniform."""
    return int(np.exp(rng.uniform(0, np.log(most + 1))))


def window(rng, axes):
    """Return a spatial size, a kernel, and geometry that fits them."""
    kernel, stride = (tuple(length(rng, most) for _ in range(axes)) for most in (5, 3))
    dilation = tuple(length(rng, 3) if rng.random() < 0.3 else 1 for _ in range(axes))
    extent = [d * (k - 1) + 1 for k, d in zip(kernel, dilation, strict=True)]
    limits = [(6, 12, 40), (2, 3, 2000)][rng.random() < 0.1] if axes == 3 else (60, 90)
    size = tuple(e + length(rng, most) - 1 for e, most in zip(extent, limits, strict=True))
    padding = [tuple(rng.integers(0, k, 2)) for k in kernel] if rng.random() < 0.7 else 0
    return size, kernel, {"stride": stride, "padding": padding, "dilation": dilation}


def test_gemm(agree, dtype, seed):
    rng = np.random.default_rng(seed)
    for _ in range(12):
        m, k, n = (length(rng, 1200) for _ in range(3))
        stack = (length(rng, 20),) if m * k * n < 1e5 else ()
        trans_a, trans_b = rng.random(2) < (0.3, 0.6)
        a = integers(rng, dtype, *stack, *((k, m) if trans_a else (m, k)))
        b = integers(rng, dtype, *stack, *((n, k) if trans_b else (k, n)))
        agree("gemm", a, b, trans_a=trans_a, trans_b=trans_b, alpha=0.5)
        x, w, bias = (integers(rng, dtype, *shape) for shape in [(m, k), (n, k), (n,)])
        agree("linear", x, w, bias=bias, activation="relu")


def test_weight_gradients_in_place_and_in_strips(agree, dtype, seed):
    rng = np.random.default_rng(seed)
    for m in (length(rng, 40), 80, 128, 600):
        k, n = 128 * length(rng, 4) + seed % 2, 16 * length(rng, 40) + seed % 3
        agree("matmul_tn", integers(rng, dtype, k, m), integers(rng, dtype, k, n))


@pytest.mark.parametrize("m", [1, 7])
def test_a_few_rows_times_a_matrix(agree, dtype, seed, m):
    rng = np.random.default_rng(seed)
    k, n = rng.integers(200, 900, 2)
    rows, matrix = integers(rng, dtype, m, k), integers(rng, dtype, k, n)
    product = agree("matmul", rows, matrix)
    agree("matmul_tn", matrix, rows.T)
    agree("matmul_tn", rows.T, matrix)
    out = NativeBackend(threads=3).gemm(rows, matrix, beta=2, out=product.copy())
    assert_array_equal(out, 3 * product)


def three_passes(agree, rng, x, w, **geometry):
    conv = f"conv{x.ndim - 2}d"
    bias = integers(rng, x.dtype, len(w))
    y = agree(f"{conv}_forward", x, w, bias=bias, activation="relu", **geometry)
    dy = integers(rng, x.dtype, *y.shape)
    agree(f"{conv}_backward_input", dy, w, x.shape, **geometry)
    agree(f"{conv}_backward_filter", x, dy, w.shape, **geometry)


@pytest.mark.parametrize("axes", [2, 3])
def test_depthwise_and_pointwise_convolution(agree, dtype, seed, axes):
    rng = np.random.default_rng(seed)
    for _ in range(3):
        size, kernel, geometry = window(rng, axes)
        channels = 3 + length(rng, 60 if axes == 2 else 20)
        x = integers(rng, dtype, length(rng, 4), channels, *size)
        w = integers(rng, dtype, channels, 1, *kernel)
        three_passes(agree, rng, x, w, groups=channels, **geometry)
        three_passes(agree, rng, x, integers(rng, dtype, length(rng, 60), channels, *[1] * axes))


def test_depthwise_convolution_of_many_regions(agree, dtype, seed):
    rng = np.random.default_rng(seed)
    size, channels = [(90, 110), (4, 9000), (9, 30, 31)][seed % 3], rng.integers(8, 20)
    x, w = integers(rng, dtype, 2, channels, *size), integers(rng, dtype, channels, 1, 3, 3, 3)
    w = w if len(size) == 3 else w[..., 0]
    three_passes(agree, rng, x, w, groups=channels, stride=1 + seed // 3 % 2, padding=seed // 6)


def test_convolution_with_many_channels_and_filters(agree, dtype, seed):
    rng = np.random.default_rng(seed)
    batch, size = [(1, (37, 41)), (20, (7, 9)), (2, (3, 600)), (1, (5, 13, 14))][seed % 4]
    groups, channels, filters = 1 + seed % 3 // 2, rng.integers(30, 70), rng.integers(50, 100)
    x = integers(rng, dtype, batch, groups * channels, *size)
    w = integers(rng, dtype, groups * filters, channels, *[3] * len(size))
    three_passes(agree, rng, x, w, groups=groups, stride=1 + seed // 8, padding=seed // 4)


@pytest.mark.parametrize("axes", [2, 3])
def test_convolution(agree, dtype, seed, axes):
    rng = np.random.default_rng(seed)
    for _ in range(8):
        size, kernel, geometry = window(rng, axes)
        groups = length(rng, 24) if rng.random() < 0.3 else 1
        room = max(int(4e6 / (np.prod(size) * np.prod(kernel) * groups)), 1)
        channels = length(rng, min(room, 150))
        batch = length(rng, min(room // channels, 24))
        x = integers(rng, dtype, batch, groups * channels, *size)
        w = integers(rng, dtype, groups * length(rng, 80 // groups), channels, *kernel)
        three_passes(agree, rng, x, w, groups=groups, **geometry)


def test_convolution_of_many_small_images(agree, dtype, seed):
    rng = np.random.default_rng(seed)
    size, groups = (length(rng, 5), length(rng, 6)), 1 + seed % 3 // 2
    x = integers(rng, dtype, rng.integers(300, 900), groups * length(rng, 24), *size)
    kernel = size if seed % 2 else [length(rng, n) for n in size]
    w = integers(rng, dtype, groups * length(rng, 24), x.shape[1] // groups, *kernel)
    three_passes(agree, rng, x, w, groups=groups, padding=seed // 8)


def passes_with_channels_last(agree, rng, op, x, w, **geometry):
    y = agree(op, x, w, **geometry)
    dy, bias = integers(rng, x.dtype, *y.shape), integers(rng, x.dtype, len(w))
    epilogue = {"bias": bias, "residual": dy, "clip": (-5, 40)}
    agree(op, x, agree("pack_filters", w), filters=len(w), **epilogue, **geometry)
    agree(f"{op}_backward_input", dy, w, x.shape, residual=x, **geometry)
    agree(f"{op}_backward_filter", x, dy, w.shape, **geometry)


def test_convolution_with_channels_last(agree, dtype, seed):
    rng = np.random.default_rng(seed)
    for turn in range(4):
        size, kernel, geometry = window(rng, 2)
        room = max(int(1e6 / (np.prod(size) * np.prod(kernel))), 2)
        groups = (1, 1, length(rng, 6), 1 + length(rng, min(room, 200)))[turn]
        channels = 1 if turn == 3 else length(rng, min(room, 300) // groups + 1)
        filters = 1 if turn == 3 else length(rng, 150 // groups)
        x = integers(rng, dtype, length(rng, 3), *size, groups * channels)
        w = integers(rng, dtype, groups * filters, channels, *kernel)
        passes_with_channels_last(agree, rng, "conv2d_nhwc", x, w, groups=groups, **geometry)


def test_depthwise_3x3_with_channels_last(agree, dtype, seed):
    rng = np.random.default_rng(seed)
    x = integers(rng, dtype, 2, *(2 + rng.integers(1, 30, 2)), channels := 1 + length(rng, 90))
    geometry = {"stride": 1 + seed % 2, "padding": rng.integers(0, 5, (2, 2)).tolist()}
    w = integers(rng, dtype, channels, 1, 3, 3)
    passes_with_channels_last(agree, rng, "conv2d_nhwc", x, w, groups=channels, **geometry)


def test_a_stride_that_is_longer_than_the_image(agree, dtype, seed):
    rng = np.random.default_rng(seed)
    x, w = integers(rng, dtype, 2, 1 + seed % 2, 1, 17), integers(rng, dtype, 24, 17, 3, 3)
    passes_with_channels_last(agree, rng, "conv2d_nhwc", x, w, stride=3, padding=3)


@pytest.mark.parametrize(("side", "most"), [(8, 300), (16, 150), (40, 50)])
def test_winograd(agree, seed, side, most):
    """Few tiles and many filters, and the other way round."""
    rng, kernel = np.random.default_rng(seed), 5 if seed % 3 == 2 else 3
    size, (channels, filters) = rng.integers(5, side + 1, 2), rng.integers(most // 4, most, 2)
    x = integers(rng, "float32", 1 + side // 20, *size, channels)
    w = integers(rng, "float32", filters, channels, kernel, kernel)
    padding = rng.integers(0, kernel + 1, (2, 2)).tolist() if seed % 2 else kernel // 2
    passes_with_channels_last(agree, rng, "winograd_conv2d", x, w, padding=padding)


def test_convolution_on_many_threads(agree, seed):
    """They share Winograd's spectra, and divide both the pixels and the filters."""
    rng, many = np.random.default_rng(seed), partial(agree, threads=MANY_THREADS)
    for batch, side, most in [(1, 8, 260), (1, 30, 130), (5, 24, 70)]:
        size, (channels, filters) = side - rng.integers(4, size=2), rng.integers(most // 3, most, 2)
        x = integers(rng, "float32", batch, *size, channels)
        x[:, : rng.integers(side // 2)] = 0  # These tiles are summed directly.
        w = integers(rng, "float32", filters, channels, 3, 3)
        passes_with_channels_last(many, rng, "winograd_conv2d", x, w, padding=1)
        w = w[..., :1, :1].copy() if seed % 2 else w
        passes_with_channels_last(many, rng, "conv2d_nhwc", x, w, stride=1 + seed // 2 % 2)


def test_products_on_many_threads(agree, dtype, seed):
    """They divide both the terms and the result."""
    rng = np.random.default_rng(seed)
    k, m, n = rng.integers(300, 1100), *rng.integers(20, 200, 2)
    a, b = integers(rng, dtype, k, m), integers(rng, dtype, k, n)
    product = agree("matmul_tn", a, b, threads=MANY_THREADS)
    out = NativeBackend(threads=16).gemm(a, b, trans_a=True, beta=2, out=product.copy())
    assert_array_equal(out, 3 * product)
    rows = integers(rng, dtype, 1 + seed, m)
    agree("matmul", rows, integers(rng, dtype, m, 4 * k), threads=MANY_THREADS)


@pytest.mark.parametrize("op", ["lstm", "gru"])
def test_recurrent_layers_with_a_sample_or_two_for_each_thread(op, dtype, seed):
    """These sums are not exact. Their terms are about 1 in size, and the layers forget errors."""
    rng = np.random.default_rng(seed)
    gates, samples, hidden = 4 if op == "lstm" else 3, rng.integers(5, 9), rng.integers(30, 100)
    x, dy, weight, bias, states = (
        rng.uniform(-1, 1, shape).astype(dtype)
        for shape in [
            *((17, samples, gates * hidden), (17, samples, hidden), (gates * hidden, hidden)),
            *((4 - gates, gates * hidden), (gates - 2, samples, hidden)),
        ]
    )
    weight /= np.sqrt(hidden)
    options = {"lengths": rng.integers(10, 18, samples), "reverse": seed % 2 == 1}

    def both_passes(backend):
        saved = np.empty((gates + 2, *dy.shape), dtype)
        results = getattr(backend, op)(x, weight, *bias, *states, saved=saved, **options)
        return results + getattr(backend, f"{op}_backward")(dy, *states, saved, weight, **options)

    expected = both_passes(ORACLE)
    for i, isa in enumerate(USABLE):
        results = both_passes(NativeBackend(isa=isa, threads=(4, 16)[(seed // 2 + i) % 2]))
        for result, right in zip(results, expected, strict=True):
            assert_rounded(result, right, scale=1)


def test_pooling_with_channels_last(agree, dtype, seed):
    rng = np.random.default_rng(seed)
    x = integers(rng, dtype, 2, 1, *(2 * rng.integers(2, 20, 2)), 1 + length(rng, 90))
    for kernel, padding in (2, 0), (3, 1):
        window = (kernel, kernel, 1), (2, 2, 1), (padding, padding, 0)
        geometry = dict(zip(("kernel_size", "stride", "padding"), window, strict=True))
        y = agree("max_pool3d", x, **geometry)
        agree("max_pool3d_backprop", integers(rng, dtype, *y.shape), x, **geometry)


@pytest.mark.parametrize("axes", [2, 3])
def test_max_pooling(agree, dtype, seed, axes):
    rng = np.random.default_rng(seed)
    for _ in range(8):
        size, kernel, geometry = window(rng, axes)
        if rng.random() < 0.2:
            kernel, geometry = tuple(max(n - rng.integers(2), 1) for n in size), {"stride": 1}
        elif rng.random() < 0.3:
            size, kernel, geometry = [n + 1 for n in size], 2, {"ceil_mode": rng.random() < 0.5}
        x = integers(rng, dtype, length(rng, 4), length(rng, 9), *size)
        x[rng.random(x.shape) < 0.01] = np.nan
        y = agree(f"max_pool{axes}d", x, kernel, **geometry)
        _, indices = agree(f"max_pool{axes}d_with_indices", x, kernel, **geometry)
        dy = integers(rng, dtype, *y.shape)
        agree(f"max_pool{axes}d_backprop", dy, x, kernel, **geometry)
        agree(f"max_pool{axes}d_backprop", dy, x, kernel, indices=indices, **geometry)


@pytest.mark.parametrize("window", [{}, {"stride": (1, 2), "dilation": (2, 1)}, {"padding": 1}])
def test_pooling_of_planes_that_two_rows_of_windows_span(agree, dtype, seed, window):
    rng = np.random.default_rng(seed)
    x = integers(rng, dtype, 3, 5, 4, 2 + seed + seed // 2)
    y = agree("max_pool2d", x, 2, **window)
    agree("max_pool2d_backprop", integers(rng, dtype, *y.shape), x, 2, **window)
    agree("avg_pool2d", x, 2, padding=window.get("padding", 0))


@pytest.mark.parametrize("axes", [1, 2, 3])
def test_interpolation(agree, dtype, seed, axes):
    rng = np.random.default_rng(seed)
    for _ in range(4):
        small = [length(rng, (3000, 130, 24)[axes - 1]) for _ in range(axes)]
        # Doubling or halving has linear weights that are powers of two, or three times one.
        size, target = zip(*[rng.choice([n, 2 * n], 2) for n in small], strict=True)
        x = integers(rng, dtype, length(rng, 3), length(rng, 12), *size)
        for mode in ("nearest", "linear"):
            y = agree("interpolate", x, target, mode=mode)
            agree("interpolate_backward", integers(rng, dtype, *y.shape), x.shape, mode=mode)


def test_windows_that_lie_far_apart_in_the_padding(dtype, seed):
    rng, far = np.random.default_rng(seed), 2**31 - 1
    x, w = integers(rng, dtype, 1, 16, 2, 2, 130), integers(rng, dtype, 16, 16, 2, 2, 3)
    steps = {"stride": (far, far, 1), "padding": (far, far, 0)}
    for isa in USABLE:
        backend = NativeBackend(isa=isa)
        y = backend.conv3d_forward(x, w, **steps)
        expected = np.zeros((1, 16, 3, 3, 128), dtype)
        expected[:, :, 1:2, 1:2] = near = ORACLE.conv3d_forward(x, w)
        assert_array_equal(y, expected)
        dw = backend.conv3d_backward_filter(x, np.sign(y), w.shape, **steps)
        assert_array_equal(dw, ORACLE.conv3d_backward_filter(x, np.sign(near), w.shape))


def shape_within(rng, elements, axes):
    """Return a shape of up to so many elements, whose long axes may be any."""
    shape = []
    for _ in range(axes - 1):
        shape.append(length(rng, max(int((elements / np.prod(shape)) ** 0.6), 1)))
    return tuple(map(int, rng.permutation([*shape, max(elements // np.prod(shape, dtype=int), 1)])))


def test_chains_of_inputs_that_broadcast(agree, dtype, seed):
    rng = np.random.default_rng(seed)
    functions = [("add", 2), ("subtract", 2), ("minimum", 2), ("less", 2), ("where", 3), ("abs", 1)]
    for axes in (1, 2, 2, 3, 4, 6):
        shape = shape_within(rng, rng.integers(500, 60_000), axes)
        forms = [np.where(rng.random(axes) < 0.6, shape, 1)[rng.integers(2) :] for _ in range(4)]
        inputs = [np.asarray(integers(rng, dtype, *form)) for form in forms]
        agree("elementwise", "where", inputs[:3], shape=shape)
        steps = []
        for value in range(4, 6 + length(rng, 12)):
            function, operands = functions[rng.integers(len(functions))]
            steps.append((function, value - 1, *rng.integers(0, value, operands - 1)))
        keep = 4 + rng.permutation(len(steps) - 1)[: rng.integers(3)]
        agree("elementwise_chain", steps, inputs, keep=tuple(keep), shape=shape)


def test_reductions(agree, dtype, seed):
    rng = np.random.default_rng(seed)
    for axes in (1, 2, 2, 3):
        x = integers(rng, dtype, *shape_within(rng, rng.integers(30_000, 120_000), axes))
        for axis in range(axes):
            agree("reduce_sum", x, axis=axis)
            agree("cumsum", x, axis=axis)
        x.flat[rng.integers(0, x.size, 6)] = 4, 4, 5, -4, -5, np.nan if seed % 2 else 5
        for axis in range(axes):
            for op in ("reduce_max", "reduce_min", "argmax"):
                agree(op, x, axis=axis)


def test_transposes_and_slices(agree, dtype, seed):
    rng = np.random.default_rng(seed)
    for axes in (1, 2, 2, 3, 4, 5):
        shape = shape_within(rng, rng.integers(1000, 150_000), axes)
        x = np.arange(np.prod(shape), dtype=dtype).reshape(shape)
        agree("transpose", x, rng.permutation(axes).tolist())
        steps = rng.choice([1, 1, 1, -1, 2, -3], axes).tolist()
        parts = [
            range(n)[::step][rng.integers(2) :] or range(1)
            for n, step in zip(shape, steps, strict=True)
        ]
        starts = [part[0] for part in parts]
        y = agree("strided_slice", x, tuple(map(len, parts)), starts, steps)
        agree("strided_slice_backward", y, shape, starts, steps)


def test_gathers(agree, dtype, seed):
    rng = np.random.default_rng(seed)
    for inner in (1, length(rng, 40), rng.integers(1000, 2200)):
        outer, channels = length(rng, 4), length(rng, 60)
        x = integers(rng, dtype, outer, channels, inner)
        indices = np.minimum(rng.geometric(0.2, 90_000 // (outer * inner)), channels) - 1
        y = agree("take", x, indices, axis=1)
        agree("take_backward", integers(rng, dtype, *y.shape), indices, x.shape, axis=1)


def test_gathers_of_many_short_lines(agree, dtype, seed):
    rng = np.random.default_rng(seed)
    lines, channels = rng.integers(2000, 3000), length(rng, 60)
    indices = rng.integers(channels, size=channels)
    dy = integers(rng, dtype, lines, channels)
    agree("take_backward", dy, indices, dy.shape, axis=1)


def test_integer_products(agree, seed):
    rng = np.random.default_rng(seed)
    size, kernel, geometry = window(rng, 2)
    groups, channels, filters = 1 + seed % 3 // 2, length(rng, 24), length(rng, 150)
    images = (2, *size, groups * channels), (groups * filters, *kernel, channels)
    m, k, n = length(rng, 700), length(rng, 1500), length(rng, 600)
    for op, (x, w), options in [
        ("integer_conv2d", images, {"kernel_size": kernel, "groups": groups, **geometry}),
        ("integer_linear", ((m, k), (n, k)), {}),
    ]:
        # Few large inputs are split off, and many are widened. Here their share rises along x.
        share = np.linspace(0, seed % 3 / 4, np.prod(x)).reshape(x)
        x = rng.integers(np.where(rng.random(x) < share, 256, 40))
        x = x.astype(("uint8", "int8", "float32")[(seed // 3 + m) % 3])
        weight = pack_integers(
            rng.integers(256, size=w, dtype="uint8"), 7, groups=options.get("groups", 1)
        )
        agree(op, x, np.float32([1, 5]), *weight, None, dtype="int32", **options)
        scales = rng.random(w[0], np.float32) / 1e4
        agree(op, x, np.float32([1, 5]), *weight, scales, dtype="uint8", out_zero=9, **options)


@pytest.mark.parametrize("format", FORMATS)
def test_products_with_fewer_bits(agree, seed, format):
    rng = np.random.default_rng(seed)
    size, kernel, geometry = window(rng, 2)
    channels, k, by_row = length(rng, 40), length(rng, 1500), format == "int8" and seed % 2 == 0
    for op, x, shape, options in [
        ("quantized_conv2d", (1, *size, channels), (length(rng, 90), *kernel, channels), geometry),
        ("quantized_linear", (length(rng, 500), k), (length(rng, 200), k), {}),
    ]:
        x, w = integers(rng, "float32", *x), integers(rng, "float32", *shape)
        # With these in each block, every scale is 1.
        x[..., ::32], x[..., 1::32] = 126, 0
        w[..., ::32] = -8 if format == "int4" else 127
        weight = pack_weight(*quantize_weight(w, format, by_filter=by_row), format)
        agree(op, x, *weight, format=format, filters=len(w), by_row=by_row, **options)
