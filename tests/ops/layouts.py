"""The ways that an array can lie in memory."""

import tempfile

import numpy as np


def strided(t):
    return np.repeat(t, 2, -1)[..., ::2]


def backwards(t):
    return np.flip(np.flip(t).copy()) if t.ndim else t


def broadcast(t):
    return np.broadcast_to(t[..., :1] if t.ndim else t, t.shape)


def read_only(t):
    t = t.copy()
    t.flags.writeable = False
    return t


def unaligned(t):
    moved = np.zeros(t.nbytes + 1, np.uint8)[1:].view(t.dtype).reshape(t.shape)
    moved[...] = t
    assert t.itemsize == 1 or not moved.flags.aligned
    return moved


def memory_mapped(t):
    with tempfile.TemporaryFile() as file:
        file.write(t.tobytes())
        file.flush()
        return np.memmap(file, t.dtype, "r", shape=t.shape)


LAYOUTS = {
    layout.__name__: layout
    for layout in (
        strided,
        backwards,
        broadcast,
        read_only,
        unaligned,
        memory_mapped,
        np.asfortranarray,
    )
}


def fenced(t):
    """Return a copy of ``t`` between two fences, and a function that says if they still stand."""
    fence = np.full(67, 123, t.dtype)
    memory = np.concatenate([fence, t.ravel(), fence])
    ends = memory[: fence.size], memory[-fence.size :]
    inside = memory[fence.size : -fence.size].reshape(t.shape)
    return inside, lambda: all((end == fence).all() for end in ends)
