"""All of the `onnx` package's node tests. ``python -m tests.onnx.node_cases`` counts them.

It does so for nativenn and for ONNX Runtime, and with ``-v`` lists the cases that do not pass.
"""

import sys
import warnings
from collections import Counter

import numpy as np

import nativenn.onnx
from tests.onnx.support import onnx, ort

ORDINARY_TYPES = {1, 2, 3, 4, 5, 6, 7, 9, 10, 11, 12, 13}
"""NumPy's own: booleans, integers of 8 to 64 bits, and floats of 16 to 64."""
DRAWS = {"Bernoulli", "RandomUniformLike"}
"""The cases of these operators hold one generator's numbers, which no runtime has to give."""


def collect():
    from onnx.backend.test.case.node import collect_testcases

    with warnings.catch_warnings(), np.errstate(all="ignore"):
        warnings.simplefilter("ignore")
        return collect_testcases(None)


def is_ordinary(case):
    """Say whether all inputs and outputs are tensors of ordinary types."""
    ports = (*case.model.graph.input, *case.model.graph.output)
    return {port.type.tensor_type.elem_type for port in ports} <= ORDINARY_TYPES


def is_random(case):
    return any(node.op_type in DRAWS for node in case.model.graph.node)


def as_value(value):
    """Return a tensor as an array, a sequence as a list of them, and an empty optional as None."""
    if value is None or isinstance(value, list):
        return value and [as_value(entry) for entry in value]
    is_proto = isinstance(value, onnx.TensorProto)
    return onnx.numpy_helper.to_array(value) if is_proto else np.asarray(value)


def assert_matches(y, wanted, case):
    if wanted is None:
        assert y is None, case.name
    elif isinstance(wanted, list):
        assert len(y) == len(wanted), case.name
        for entry, its_wanted in zip(y, wanted, strict=True):
            assert_matches(entry, its_wanted, case)
    elif wanted.dtype.kind in "OU":
        assert y.tolist() == wanted.tolist(), case.name
    else:
        assert (y.shape, y.dtype) == (wanted.shape, wanted.dtype), case.name
        if wanted.dtype.kind in "biu":
            np.testing.assert_array_equal(y, wanted, err_msg=case.name)
        else:
            y, wanted = y.astype(np.float64), wanted.astype(np.float64)
            np.testing.assert_allclose(y, wanted, case.rtol, case.atol, err_msg=case.name)


def run(case, open_session):
    """Raise `AssertionError` for a result that is outside the case's own tolerance."""
    session = open_session(case.model.SerializeToString())
    for inputs, outputs in case.data_sets:
        feed = {v.name: as_value(x) for v, x in zip(case.model.graph.input, inputs, strict=True)}
        assert_matches(session.run(None, feed), as_value(list(outputs)), case)


def verdict(case, open_session, refusal):
    """Return how a case ends, and any message. ``refusal`` is the error that counts as one."""
    try:
        run(case, open_session)
    except AssertionError as error:
        return "random" if is_random(case) else "wrong", str(error)
    except refusal as error:
        return "refused", str(error)
    except Exception as error:
        return "failed", repr(error)
    return "passed", ""


def main():
    ort.set_default_logger_severity(4)
    cases = collect()
    runtimes = {
        f"nativenn {nativenn.__version__}": (nativenn.onnx.InferenceSession, nativenn.Unsupported),
        f"ONNX Runtime {ort.__version__}": (ort.InferenceSession, Exception),
    }
    print(f"onnx {onnx.__version__}")
    for name, runtime in runtimes.items():
        counts = {"all": Counter(), "ordinary types": Counter()}
        for case in cases:
            outcome, message = verdict(case, *runtime)
            counts["all"][outcome] += 1
            counts["ordinary types"][outcome] += is_ordinary(case)
            if message and "-v" in sys.argv:
                print(f"  {case.name}: {outcome}: {' '.join(message.split())[:200]}")
        for group, count in counts.items():
            outcomes = ", ".join(f"{n} {outcome}" for outcome, n in count.most_common() if n)
            share = count["passed"] / count.total()
            print(f"{name}, {group}: {share:.1%} of {count.total()} ({outcomes})")


if __name__ == "__main__":
    main()
