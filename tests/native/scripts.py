"""What the scripts that tests run in a new process share. Each starts with ``import *``."""

import os
import threading

import numpy as np

import nativenn

# ThreadSanitizer adds a thread of its own to the first one, which must not count as ours.
_first = threading.Thread()
_first.start()
_first.join()


def work(backend="native", draw=lambda rng, shape: rng.integers(-2, 3, shape)):
    """Give several threads enough to do in every kernel. The usual draws make results exact."""
    be, rng = nativenn.get_backend(backend), np.random.default_rng(0)
    shapes = [(16, 8, 32, 32), (8, 8, 3, 3), (8, 1, 3, 3), (512, 2048)]
    x, w, depthwise, b = (draw(rng, shape).astype("float32") for shape in shapes)
    a = x.reshape(256, 512)
    pooled, indices = be.max_pool2d_with_indices(x, 2)
    return [
        *(be.matmul_nt(a, a), be.matmul(a[:1], b), be.relu(x), be.bias_grad(x, axis=1)),
        *(pooled, be.max_pool2d_backprop(pooled, x, 2, indices=indices), be.im2col(x, 2)),
        *(be.conv2d_forward(x, w), be.conv2d_forward(x, depthwise, groups=8)),
        be.conv2d_backward_input(x, w, x.shape, padding=1),
        be.conv2d_backward_filter(x, x, w.shape, padding=1),
        *(be.interpolate(x, (64, 64)), be.mse(x, 2 * x), be.concat((x, x)), be.dropout(x, 0.5, 1)),
    ]


def inexact_work(backend="native"):
    """Return the bytes of results that depend on the order of their sums."""
    be = nativenn.get_backend(backend)
    results = work(be, lambda rng, shape: rng.normal(size=shape))
    x = results[2]
    mean, var = be.batch_moments(x)
    results += [be.softmax(x), be.cross_entropy(x, np.zeros((16, 32, 32), int)), mean, var]
    results += [
        be.batch_norm(x, mean, var, mean, var),
        *be.batch_norm_backward(x, x, mean, var, var),
    ]
    # Tall products are cut into slices for slow cores. Many threads share spectra and weights.
    tall, images = x.reshape(-1, 64)[:2000], x.reshape(-1, 16, 16, 32)[:2]
    w, wide = tall[:144].reshape(32, 32, 3, 3), x.reshape(-1, 256)
    results += [
        be.matmul(tall, tall[:64]),
        be.matmul_nt(tall, tall[:200]),
        be.matmul_nt(np.tile(wide, (2, 1)), wide[:256]),
        be.lstm(tall[:384].reshape(16, 6, 256), tall[:256] / 64, tall[:6], tall[:6])[0],
        be.winograd_conv2d(images, w, padding=1),
        be.winograd_conv2d_backward_filter(images + 1, images + 1, w.shape, padding=1),
    ]
    return b"".join(np.asarray(result).tobytes() for result in results)


def verify(backend="native"):
    for ours, expected in zip(work(backend), work("numpy"), strict=True):
        np.testing.assert_array_equal(ours, expected)


def threads():
    """Return the ids of this process's threads, other than Python's own."""
    pythons = {thread.native_id for thread in (_first, *threading.enumerate())}
    return set(map(int, os.listdir("/proc/self/task"))) - pythons


def started_by(function):
    """Return the ids of the threads that a call leaves behind."""
    before = threads()
    function()
    return threads() - before
