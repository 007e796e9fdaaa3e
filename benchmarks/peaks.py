"""The machine's peak rates, as functions to time beside a workload."""

import ctypes
import functools
import os
import subprocess
import tempfile
from pathlib import Path

import numpy as np

import nativenn

_VECTORS = {"avx2": (32, ["-mavx2", "-mfma"]), "avx512": (64, ["-mavx512f", "-mfma"])}
_VECTORS |= {"avx_vnni": _VECTORS["avx2"], "avx512_vnni": _VECTORS["avx512"]}
_CHAINS, _STEPS = 12, 400_000


def arithmetic(dtype):
    """Return a function that only multiplies and adds, and its FLOP. Both types run as fast."""
    library, vector_bytes = _library()
    threads, lanes = nativenn.get_num_threads(), vector_bytes // np.dtype(dtype).itemsize
    arguments = ctypes.c_long(_STEPS), ctypes.c_float(0.5), threads
    return lambda: library.multiply_add(*arguments), 2 * _STEPS * _CHAINS * lanes * threads


def copying(moved):
    """Return a function that copies, with a workload's footprint in the caches, and its bytes."""
    library, _ = _library()
    buffers = [np.ones(moved // 2, np.uint8) for _ in range(2)]
    pointers = [buffer.ctypes.data_as(ctypes.c_void_p) for buffer in buffers]
    arguments = *pointers, ctypes.c_long(moved // 2), nativenn.get_num_threads()
    return lambda: library.copy(*arguments), moved


@functools.cache
def _library():
    isa = nativenn.get_backend().info()["instruction set"]
    vector_bytes, flags = _VECTORS.get(isa, (16, []))
    flags = [*flags, "-O2", "-ffp-contract=fast", "-fopenmp", f"-DVECTOR_BYTES={vector_bytes}"]
    with tempfile.TemporaryDirectory() as folder:
        source, target = Path(__file__).with_suffix(".c"), os.path.join(folder, "peaks.so")
        compiler = os.environ.get("CC", "cc")
        subprocess.run([compiler, *flags, "-shared", "-fPIC", source, "-o", target], check=True)
        return ctypes.CDLL(target), vector_bytes
