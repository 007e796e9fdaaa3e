"""Throw seeded bad arguments at every public method, under a cap on memory.

``python -m tests.ops.fuzz BACKEND SEED`` prints each call before it makes it, so the last line
names the culprit of a crash or a hang. A call must give another backend's answer, or a clear error.
"""

import faulthandler
import random
import resource
import sys
from collections import Counter
from pathlib import Path

import numpy as np

import nativenn
from tests.ops.examples import NAMES, example, parameters, replaced, run, tensors, with_out
from tests.ops.helpers import HUGE, INF, NAN, assert_all_exact, assert_all_rounded
from tests.ops.layouts import LAYOUTS

CALLS = 150
HEADROOM = 2**30
PATIENCE = 60
ABSURD = 10**6

INTEGERS = [
    0,
    1,
    1,
    2,
    2,
    3,
    5,
    -1,
    -2,
    HUGE,
    HUGE,
    2**31,
    2**32 + 1,
    2**59,
    2**63,
    2**64,
    10**5000,
]
INTEGERS += [-(2**31), -(2**63) - 1, np.int8(2), np.uint64(2**64 - 1)]
OTHERS = [
    None,
    True,
    False,
    0.5,
    -0.5,
    NAN,
    INF,
    np.float32(0.5),
    1j,
    b"1",
    ...,
    object,
    {},
    (),
    [],
]
OTHERS += ["", "same", "valid", "relu", "linear", "lanczos3", "nearest", "float32", "i1", "f4,("]
OTHERS += ["add", "exp", "where"]
OTHERS += [[[1], [1, 2]], [[[[1]]]], range(2), range(2**62), range(2**64), {1, 2}]
TYPES = ["float32", "float16", "int64", "uint8", "uint64", "bool", ">f8", "complex64", "U1"]


def storage_examples():
    return {
        "empty": {"shape": (2, 3), "dtype": "float64"},
        "zeros": {"shape": (2, 3), "dtype": "float64"},
        "asarray": {"data": np.ones((2, 3)), "dtype": "float64"},
        "to_numpy": {"t": np.ones((2, 3))},
        "load": {"dst": np.zeros((2, 3)), "data": np.ones((2, 3))},
        "fill_scalar": {"dst": np.zeros((2, 3)), "value": 1.0},
        "fill_random": {
            "dst": np.ones(3),
            "mean": 0.0,
            "std": 1.0,
            "rng": np.random.default_rng(0),
        },
        "resize_buffer": {"t": np.ones((2, 3)), "shape": (3, 3)},
    }


METHODS = [*storage_examples(), *NAMES]


def spoil_tensor(pick, t, others):
    """Return ``t`` in another type, layout or shape, or as a view of another argument."""
    kind = pick(range(6)) if t.size < ABSURD else 5
    if kind == 0:
        return np.ones(t.shape, pick(TYPES))
    if kind == 1 and t.size > 1 and t.dtype.itemsize == 8:
        return pick(list(LAYOUTS.values()))(t)
    if kind == 2:
        other = pick(others)
        flat = other.reshape(-1)[pick([0, 1]) :] if other.size < ABSURD else other
        return flat[: t.size].reshape(t.shape) if t.size <= flat.size < ABSURD else other
    if kind == 3 and t.dtype.kind == "i":
        return np.full(t.shape, pick([-1, 0, 3, 20, 60, 2**62, -(2**63)]))
    shape = list(t.shape) if kind < 5 else [pick([0, 1, 2]) for _ in range(pick(range(7)))]
    if shape:
        shape[pick(range(len(shape)))] = pick([0, 1, 2, 7, 2**40])
    return filled(shape, t.dtype)


def filled(shape, dtype):
    """Return ones, which take no memory if there are absurdly many."""
    if sum(length > ABSURD for length in shape) > 1:
        shape = [0]
    ones = np.broadcast_to(np.ones((), dtype), shape)
    return ones.copy() if ones.size < ABSURD else ones


def spoil_value(pick, value):
    if isinstance(value, tuple) and value and pick([True, True, False]):
        i = pick(range(len(value)))
        return (*value[:i], spoil_value(pick, value[i]), *value[i + 1 :])
    pair = (pick(INTEGERS), pick(INTEGERS))
    return pick([*pair, pick(OTHERS), pick(OTHERS), pair, (pair,) * pick([2, 3]), (1,) * 70])


def spoiled(op, seed):
    """Return a call with up to three arguments changed. The same seed builds the same call."""
    pick = random.Random(f"{op} {seed}").choice
    if op in NAMES:
        args = pick([example, with_out])(op, n=pick([0, 2, 2, 2]), c=pick([0, 3, 3, 3, 3]))
    else:
        args = storage_examples()[op]
    for _ in range(pick([1, 1, 2, 3])):
        found = {name: t for name, t in tensors(args).items() if name.count("[") < 2}
        name = pick([*parameters(op), *found])
        if name in found and pick([True] * 5 + [False]):
            args = replaced(args, name, spoil_tensor(pick, found[name], list(found.values())))
        elif name not in found or "[" not in name:
            args = {**args, name: spoil_value(pick, args.get(name))}
    return args


def summary(value):
    if isinstance(value, (tuple, list)):
        return f"({', '.join(map(summary, value[:6]))})"
    if isinstance(value, np.ndarray):
        return f"{value.dtype}{list(value.shape)}"
    return "10**5000" if type(value) is int and value > 2**99 else repr(value)


def attempt(backend, op, args):
    """Return the results of a call, or the error with which it was refused."""
    small = [t for t in tensors(args).values() if t.size < ABSURD]
    before = [t.tobytes() for t in small]
    try:
        return run(backend, op, args)
    except (ValueError, TypeError) as error:
        if not str(error).startswith(f"{op}: "):
            raise
        assert [t.tobytes() for t in small] == before
        return error
    except MemoryError as error:
        return error


def check(backend, oracle, op, seed):
    """Make one call on both backends, and return the name of its outcome."""
    args = spoiled(op, seed)
    print(op, seed, *(f"{name}={summary(value)}" for name, value in args.items()), flush=True)
    results, expected = attempt(backend, op, args), attempt(oracle, op, spoiled(op, seed))
    if isinstance(results, MemoryError) or isinstance(expected, MemoryError):
        return "MemoryError"
    if isinstance(results, Exception) or isinstance(expected, Exception):
        assert repr(results) == repr(expected)
        return type(results).__name__
    assert list(map(np.shape, results)) == list(map(np.shape, expected))
    comparable = op != "empty" and all(0 < np.size(result) < ABSURD for result in results)
    if comparable and op not in NAMES:
        assert_all_exact(results, expected)
    elif comparable:
        narrow = any(t.dtype == "float32" for t in tensors(args).values())
        narrow |= op.startswith("quantized")  # These compute in float32 in either type.
        assert_all_rounded(results, expected, "float32" if narrow else "float64")
    return "answer"


def cap_memory():
    used = int(Path("/proc/self/statm").read_text().split()[0]) * resource.getpagesize()
    resource.setrlimit(resource.RLIMIT_AS, (used + HEADROOM, used + HEADROOM))


def main(name, first_seed):
    backend = nativenn.get_backend(name)
    oracle = nativenn.get_backend("reference" if name == "numpy" else "numpy")
    # BLAS reserves its buffers on first use, and aborts if it cannot.
    np.ones((256, 256)) @ np.ones((256, 256))
    cap_memory()
    outcomes = Counter()
    for op in METHODS:
        faulthandler.dump_traceback_later(PATIENCE, exit=True)
        outcomes.update(check(backend, oracle, op, first_seed + i) for i in range(CALLS))
    print(*sorted(outcomes))


if __name__ == "__main__":
    main(sys.argv[1], int(sys.argv[2]))
