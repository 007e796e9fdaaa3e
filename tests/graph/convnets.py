"""Random convolutional networks, with the patterns that passes rewrite and their near misses."""

import numpy as np

from nativenn import nn, ops

WIDTHS = (3, 8, 16, 17)


class RandomNet(nn.Module):
    """Each step is one of `STEPS` on the last value. Some also read an earlier one."""

    def __init__(self, seed, axes=2, steps=9):
        rng = np.random.default_rng(seed)
        self.shape = (int(rng.choice([1, 3, 8])), *rng.integers(5, 8, axes).tolist())
        self.steps, layers, channels = [], [], self.shape[0]
        for step in (convolution, *rng.choice(STEPS, steps)):
            apply, own, channels = step(rng, axes, channels)
            self.steps.append((apply, slice(len(layers), len(layers) + len(own)), rng.random()))
            layers += own
        self.layers = layers

    def forward(self, x):
        seen = []
        for apply, own, _ in self.steps:
            x = apply(x, *self.layers[own])
            seen.append(x)
        return x, *(t for t, (*_, luck) in zip(seen, self.steps, strict=True) if luck < 0.1)


def pick(rng, *choices):
    return choices[rng.integers(len(choices))]


def conv(rng, axes, filters, **options):
    layer, bias = (nn.Conv1d, nn.Conv2d)[axes - 1], pick(rng, True, False)
    return layer(filters, pick(rng, 1, 3, 3), padding="same", bias=bias, **options)


def activation(rng):
    return pick(rng, nn.ReLU, nn.ReLU, nn.ReLU6, nn.ReLU6, nn.Tanh)()


def in_turn(x, *layers):
    for layer in layers:
        x = layer(x)
    return x


def convolution(rng, axes, channels):
    filters = pick(rng, *WIDTHS, 16)
    after = [nn.BatchNorm(affine=pick(rng, True, False)), activation(rng)][rng.integers(3) :]
    return in_turn, [conv(rng, axes, filters, dilation=pick(rng, 1, 1, 2)), *after], filters


def depthwise(rng, axes, channels):
    layer = conv(rng, axes, channels, groups=channels, stride=pick(rng, 1, 1, 2))
    return in_turn, [layer, nn.BatchNorm(), activation(rng)], channels


def transposed(rng, axes, channels):
    layer, groups = (nn.ConvTranspose1d, nn.ConvTranspose2d)[axes - 1], 2 - channels % 2
    up = layer(16 * groups, 2, groups=groups, bias=pick(rng, True, False))
    return in_turn, [up, nn.BatchNorm()][: pick(rng, 1, 2, 2)], 16 * groups


def residual(rng, axes, channels):
    body = nn.Sequential([conv(rng, axes, channels), nn.BatchNorm()][: pick(rng, 1, 2)])
    shortcut = pick(rng, nn.Tanh(), nn.BatchNorm(), conv(rng, axes, channels))
    apply = pick(
        rng,
        lambda x, body, shortcut, last: last(body(x) + shortcut(x)),
        lambda x, body, shortcut, last: last(shortcut(x) + body(x) + x),
        lambda x, body, shortcut, last: last(body(x)) + shortcut(x),
        lambda x, body, shortcut, last: last(body(x) + shortcut(x)[:1]),
        lambda x, body, shortcut, last: last((y := body(x)) + y) * shortcut(y),
    )
    return apply, [body, shortcut, activation(rng)], channels


def read_twice(rng, axes, channels):
    def apply(x, layer, norm, last):
        return last(z := norm(y := layer(x))) - pick_one(y, z)

    pick_one = pick(rng, lambda y, z: y, lambda y, z: z)
    return apply, [conv(rng, axes, 16), nn.BatchNorm(), activation(rng)], 16


def clipped(rng, axes, channels):
    clip = pick(
        rng,
        lambda y: ops.clip(y, -0.3, 0.4),
        lambda y: ops.maximum(-0.2, ops.minimum(y, 0.5)),
        lambda y: ops.minimum(ops.relu(y), -0.1) + ops.sin(y[:1]),
        lambda y: ops.where(y < 0.1, 0.2, y),
        lambda y: ops.where(y < 0.1, y, 0.1),
    )
    return lambda x, layer: clip(layer(x)), [conv(rng, axes, 16)], 16


def branches(rng, axes, channels):
    def apply(x, layer):
        return ops.concat([x, layer(x)], 1)

    filters = pick(rng, *WIDTHS)
    return apply, [conv(rng, axes, filters)], channels + filters


def squeeze_excite(rng, axes, channels):
    def apply(x, pool, dense, norm):
        return x * ops.sigmoid(norm(dense(pool(x)))).reshape(*x.shape[:2], *[1] * axes)

    return apply, [nn.GlobalAvgPool(), nn.Linear(channels), nn.BatchNorm()], channels


def padding(rng, axes, channels):
    return in_turn, [nn.ZeroPadding2d(((1, 0), (2, 1)))] * (axes == 2), channels


def function(rng, axes, channels):
    per_channel, axis = rng.normal(size=(channels, *[1] * axes)), int(rng.integers(2 + axes))
    widths = [(0, 0), (0, 0), *[(1, 0)] * axes]
    apply = pick(
        rng,
        lambda x: ops.max_pool(ops.relu(x), 3, 2, 1),
        lambda x: ops.max_pool(x, 2, 1, "same", ceil_mode=True),
        lambda x: ops.avg_pool(x, 3, 2, 1, ceil_mode=True, count_include_pad=False),
        lambda x: ops.interpolate(x, 6),
        lambda x: ops.interpolate(x, 5, mode="linear"),
        lambda x: x * per_channel + np.linspace(0, 1, x.shape[-1]),
        lambda x: x - x.mean(axis, keepdims=True) / 2,
        lambda x: x - x.max(tuple(range(2, x.ndim)), keepdims=True),
        lambda x: ops.cumsum(x, axis) / 4,
        lambda x: ops.concat(ops.split(x, [1], axis)[::-1], axis),
        lambda x: ops.flip(x, axis)[..., ::2],
        lambda x: ops.pad(x, widths),
        lambda x: ops.pad(x, widths, "edge"),
        lambda x: ops.softmax(x, 1),
        lambda x: ops.swapaxes(ops.sin(ops.swapaxes(x, 1, -1)), 1, -1),
    )
    return apply, [], channels


STEPS = [
    *(convolution, depthwise, transposed, residual, residual, read_twice, clipped),
    *(branches, squeeze_excite, padding, function, function, function, function, function),
]
