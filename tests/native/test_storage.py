"""The allocation and the quick check that go through NumPy's C interface."""

import gc
import sys

import numpy as np
import pytest

from nativenn.backends.native import NativeBackend

NATIVE = NativeBackend()


@pytest.mark.parametrize("dtype", ["float32", "float64", "uint8", "int64"])
def test_a_large_tensor_starts_on_a_cache_line_and_keeps_its_memory(dtype):
    tensors = [NATIVE.empty((n, 1367), dtype) for n in range(3, 20)]
    gc.collect()
    for i, t in enumerate(tensors):
        t[...] = i
        assert (t.ctypes.data % 64, t.dtype, t.flags.c_contiguous) == (0, dtype, True)
        assert t.ctypes.data + t.nbytes <= t.base.ctypes.data + t.base.nbytes
    assert [set(t.flat) for t in tensors] == [{i} for i in range(len(tensors))]


@pytest.mark.parametrize("shape", [(), (3, 0), (5,), (5000,)])
def test_allocating_neither_leaks_nor_drops_a_reference_to_the_type(shape):
    dtype = np.dtype("float32", metadata={"so that it is": "not immortal"})
    before = sys.getrefcount(dtype)
    assert all(NATIVE._empty(shape, dtype).shape == shape for _ in range(50))
    assert sys.getrefcount(dtype) == before


def test_only_plain_tensors_are_vouched_for():
    memory = np.zeros(40, np.float32)
    out, x = memory[:20], memory[20:]
    assert NATIVE._are_plain(out, x, x)
    assert NATIVE._are_plain(None, x)
    unaligned = np.frombuffer(bytearray(81), np.float32, offset=1)
    swapped = x.astype(x.dtype.newbyteorder())
    others = [x[::2], x.astype(np.float64), x.astype(np.int32), x.tolist(), np.ma.array(x)]
    for odd in [unaligned, swapped, memory[19:21], *others]:
        assert not NATIVE._are_plain(out, x, odd)
        assert not NATIVE._are_plain(odd, x)
    assert not NATIVE._are_plain(np.broadcast_to(out, out.shape), x)
