"""Random programs with loops and branches, which run on `nativenn.ops` and on PyTorch alike."""

import random

import numpy as np

from nativenn import ops

WIDTH = 3


class Ours:
    tanh, sigmoid, softmax, where = ops.tanh, ops.sigmoid, ops.softmax, ops.where
    linear, cond, scan = ops.linear, ops.cond, ops.scan

    def largest(x):
        return x.max(-1, keepdims=True)

    def lookup(table, ids):
        return table[ids]


def in_pytorch(torch):
    class Theirs:
        tanh, sigmoid, where = torch.tanh, torch.sigmoid, torch.where
        linear = torch.nn.functional.linear

        def softmax(x):
            return x.softmax(-1)

        def largest(x):
            return x.amax(-1, keepdim=True)

        def lookup(table, ids):
            return table[ids]

        def cond(p, f, g, *operands):
            return f(*operands) if p else g(*operands)

        def scan(f, carry, xs):
            ys = []
            for rows in zip(*xs, strict=True):
                carry, y = f(carry, rows)
                ys.append(y)
            return carry, torch.stack(ys)

    return Theirs


def arguments(seed, steps, batch):
    """Return the floats, and the ids of each step."""
    rng = np.random.default_rng(seed)
    shapes = (steps, batch, WIDTH), (batch, WIDTH), (WIDTH, WIDTH), (WIDTH,), (5, WIDTH)
    return [rng.normal(size=shape) for shape in shapes], rng.integers(5, size=(steps, batch))


def program(seed, m):
    """Return a scalar function of `arguments`. Each part has a seed, so any may be skipped."""

    def run(floats, ids):
        xs, first, w, b, table = floats

        def grown(values, seed, depth):
            rng, values = random.Random(seed), list(values)
            for _ in range(rng.randint(1, 4)):
                x, y = rng.choice(values[-3:]), rng.choice(values)
                inner = rng.getrandbits(32)
                if depth and rng.random() < 0.4:
                    values += rng.choice([looped, looped, branched])(values, x, y, inner, depth - 1)
                else:
                    values.append(rng.choice(simple)(x, y))
            return values

        def branched(values, x, y, seed, depth):
            def side(seed):
                return lambda x: tuple(grown([*values, x], seed, depth)[-2:])

            return m.cond((x - y).sum() + 0.1 > 0, side(seed), side(seed + 1), x)

        def looped(values, x, y, seed, depth):
            def step(carry, rows):
                rng = random.Random(seed)
                row = rows[0] if rng.random() < 0.5 else m.lookup(table, rows[1]) * rows[0]
                made = grown([values[0], *carry, row], seed + 1, depth)
                # Any of them may be a carry of the step before, a row or a value from outside.
                return (m.tanh(made[-1]), rng.choice(made)), rng.choice(made)

            carry, ys = m.scan(step, (x, y), (xs, ids))
            return [*carry, (ys * xs).mean(0)][seed % 3 :]

        simple = [
            lambda x, y: m.tanh(x + y),
            lambda x, y: m.sigmoid(x) * y,
            lambda x, y: m.tanh(m.linear(x, w, b)),
            lambda x, y: m.linear(x, w, b) * 0.3,
            lambda x, y: x @ w * 0.3 + b,
            lambda x, y: m.softmax(x @ w.T),
            lambda x, y: m.where(x > 0, y, x * b),
            lambda x, y: x - m.largest(y),
            lambda x, y: m.softmax(x[:, None] @ first[:, :, None] * y[:, None])[:, 0],
        ]
        start = looped([first], first, first * b, seed, 2)
        return sum(m.tanh(t).sum() for t in grown([first, *start], seed, 2)[1:])

    return run
