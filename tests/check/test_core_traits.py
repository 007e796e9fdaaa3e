"""A backend needs only the eleven core traits to pass the checker."""

from nativenn import get_backend, traits
from nativenn.check import check_backend
from nativenn.traits._kernel import HOOKS, KERNELS

NAMES = "Gemm Sigmoid ReLU Bias Mse Axpy Adam Softmax Conv2d MaxPool2d PaddingCopy2d"
CORE = [getattr(traits, name) for name in NAMES.split()]
NUMPY = get_backend("numpy")


class CoreTraits(*(t for t in CORE if not any(t in other.__bases__ for other in CORE))):
    pass


def borrowed(hook):
    return lambda self, *args: getattr(NUMPY, hook)(*args)


# The fused hooks keep their default bodies.
Core = type(
    "Core",
    (CoreTraits,),
    {
        name: borrowed(name)
        for name, hook in HOOKS.items()
        if issubclass(CoreTraits, hook.kernel.trait) and not (hook.has_parts or hook.kernel.storage)
    },
)


def test_a_backend_with_only_the_core_traits_passes():
    report = check_backend(Core, quick=True)
    assert report.ok, str(report)
    passed = {op for op, outcome in report.outcomes.items() if outcome.status == "passed"}
    assert passed == {op for op, kernel in KERNELS.items() if issubclass(Core, kernel.trait)}
    assert report.outcomes["linear"].lacks == "Linear"
