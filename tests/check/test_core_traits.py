"""A backend needs only the eleven core traits to pass the checker."""

import pytest

from nativenn import get_backend, traits
from nativenn.check import check_backend, check_case, list_cases
from nativenn.traits._kernel import HOOKS, KERNELS

NAMES = "Gemm Sigmoid ReLU Bias Mse Axpy Adam Softmax Conv2d MaxPool2d PaddingCopy2d"
CORE = [getattr(traits, name) for name in NAMES.split()]
NUMPY = get_backend("numpy")


class CoreTraits(*(t for t in CORE if not any(t in other.__bases__ for other in CORE))):
    pass


def borrowed(hook):
    return lambda self, *args: getattr(NUMPY, hook)(*args)


# The fused hooks keep their default bodies.
BORROWED = [
    name
    for name, hook in HOOKS.items()
    if issubclass(CoreTraits, hook.kernel.trait) and not (hook.has_parts or hook.kernel.storage)
]
Core = type("Core", (CoreTraits,), {name: borrowed(name) for name in BORROWED})
OPERATIONS = [op for op, kernel in KERNELS.items() if issubclass(Core, kernel.trait)]


def test_the_default_bodies_pass_the_checker():
    with_defaults = {hook.kernel.name for name, hook in HOOKS.items() if name not in BORROWED}
    ops = [op for op in OPERATIONS if op in with_defaults or KERNELS[op].storage]
    report = check_backend(Core, against="numpy", ops=[*ops, "linear"], quick=True, jobs=1)
    assert report.ok, str(report)
    assert [op for op, outcome in report.outcomes.items() if outcome.status == "passed"] == ops
    assert report.outcomes["linear"].lacks == "Linear"


@pytest.mark.parametrize("op", OPERATIONS)
def test_every_operation_runs_without_other_traits(op):
    """A sample of the cases is enough, since the check of `numpy` covers the borrowed kernels."""
    for case in list_cases(op, quick=True)[::10]:
        assert check_case(Core, case, against="numpy", isolation="none") <= 1
