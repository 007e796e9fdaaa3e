"""The facts that the traits declare agree with what their methods and hooks do."""

import inspect

import numpy as np
import pytest

from nativenn import get_backend, traits
from nativenn.backends.numpy import NumpyBackend
from nativenn.check import list_cases
from nativenn.traits._functions import FUNCTIONS
from nativenn.traits._kernel import HOOKS, KERNELS, TRAITS

HOOKED = [name for name, kernel in KERNELS.items() if kernel.hook in HOOKS]


def _recording(name):
    def hook(self, *args):
        self.calls.append((name, args))
        return 0.0

    return hook


Recorder = type("Recorder", (NumpyBackend,), {name: _recording(name) for name in HOOKS})


def hook_call(kernel, arguments):
    recorder = Recorder()
    recorder.calls = []
    kernel.invoke(recorder, arguments)
    (call,) = recorder.calls
    return call


def identity(value):
    """Tell tensors apart by their memory, shape and type, and all else by value."""
    if isinstance(value, np.ndarray):
        return value.ctypes.data if value.size else 0, value.shape, value.dtype
    return tuple(map(identity, value)) if isinstance(value, tuple) else value


def small_calls(op, most):
    cases = [case for case in list_cases(op, quick=True) if case.effort < 3000]
    return [case.arguments() for case in cases[:: max(1, len(cases) // most)]]


@pytest.mark.parametrize("op", HOOKED)
def test_a_hook_call_goes_back_to_a_public_call_that_makes_it(op):
    calls = small_calls(op, 60)
    assert calls
    for arguments in calls:
        name, args = hook_call(KERNELS[op], arguments)
        main = HOOKS[name].kernel
        public = main.public_arguments(name, args)
        assert identity(hook_call(main, public)) == identity((name, args))
        out = {"out": public.get("out")}
        assert main.multiply_adds(public) == KERNELS[op].multiply_adds(arguments | out)


@pytest.mark.parametrize("op", HOOKED)
def test_a_hook_changes_only_the_tensors_that_it_is_said_to_write(op):
    backend = get_backend("numpy")
    for arguments in small_calls(op, 6):
        name, args = hook_call(KERNELS[op], arguments)
        hook = HOOKS[name]
        args = _copied(args)
        for i, value in enumerate(args):
            parts = value if isinstance(value, tuple) else (value,)
            arrays = [part for part in parts if isinstance(part, np.ndarray)]
            assert not arrays or i in hook.tensors or (name, i) == ("_load", 1)
            for array in arrays:
                array.flags.writeable = i in hook.writes
        with np.errstate(all="ignore"):
            getattr(backend, name)(*args)


def _copied(value):
    if type(value) is tuple:
        return tuple(map(_copied, value))
    return value.copy() if isinstance(value, np.ndarray) else value


def test_every_public_method_is_declared_and_every_trait_is_exported():
    for trait in TRAITS:
        assert getattr(traits, trait.__name__) is trait
        assert trait.__name__ in traits.__all__
        public = [n for n, m in vars(trait).items() if inspect.isfunction(m) and n[0] != "_"]
        assert public == [name for name, kernel in KERNELS.items() if kernel.trait is trait]
        hooks = {n for n, m in vars(trait).items() if inspect.isfunction(m) and n[0] == "_"}
        assert hooks == {name for name, hook in HOOKS.items() if hook.kernel.trait is trait}


@pytest.mark.parametrize("hook", HOOKS.values(), ids=list(HOOKS))
def test_optional_hooks_are_those_that_raise_unsupported(hook):
    assert hook.kernel.optional == ("raise Unsupported" in inspect.getsource(hook.default))


@pytest.mark.parametrize("op", [name for name, kernel in KERNELS.items() if kernel.function])
def test_a_small_operation_computes_the_function_that_it_names(op):
    kernel, backend = KERNELS[op], get_backend("reference")
    rng = np.random.default_rng(0)
    arguments = {name: rng.normal(size=9) for name in kernel.required}
    operands = list(arguments.values())[-FUNCTIONS[kernel.function].operands :]
    expected = backend.elementwise(kernel.function, operands)
    result = kernel.invoke(backend, arguments)
    np.testing.assert_array_equal(arguments.get("dst", result), expected)


def test_the_parts_of_a_fused_hook_follow_its_arguments():
    t = object()
    assert HOOKS["_linear"].parts((t, t, t, None, None)) == ("_gemm",)
    assert HOOKS["_linear"].parts((t, t, t, t, "relu")) == ("_gemm", "_bias_add", "_relu")
    fused = HOOKS["_conv3d_fused"].parts((t, t, t, None, "relu", t, 1))
    assert fused == ("_conv3d_forward", "_relu")
    step = HOOKS["_adam_step"].parts((t, t, t, t, t, 1, 0.1, 0.9, 0.99, 1e-8, 0.1, False))
    assert set(step) == {"_axpy", "_axpys", "_scale", "_maximum", "_adam_p"}
    assert HOOKS["_gemm"].parts((t,) * 7) == HOOKS["_col2im"].parts((t,) * 3) == ()


@pytest.mark.parametrize(
    ("op", "shapes", "settings", "count"),
    [
        ("matmul_nt", {"a": (2, 3, 5), "b": (2, 7, 5)}, {}, 2 * 3 * 5 * 7),
        ("gemm", {"a": (5, 3), "b": (5, 7)}, {"trans_a": True}, 3 * 5 * 7),
        ("linear", {"x": (2, 3, 5), "w": (7, 5)}, {}, 2 * 3 * 5 * 7),
        ("conv2d_nhwc", {"x": (1, 4, 4, 2), "w": (1, 2, 3, 3, 16), "out": (1, 2, 2, 5)}, {}, 360),
        ("conv3d_backward_input", {"dy": (1, 5, 1, 2, 2), "w": (5, 2, 1, 3, 3)}, {}, 360),
        ("attention", {"q": (1, 2, 3, 4), "v": (1, 1, 3, 5)}, {"causal": True}, 2 * 6 * 9),
        ("lstm", {"x": (3, 2, 20), "weight": (20, 5)}, {}, 600),
        ("relu", {"x": (9,)}, {}, 0),
    ],
)
def test_multiply_adds(op, shapes, settings, count):
    arguments = {name: np.empty(shape) for name, shape in shapes.items()}
    assert KERNELS[op].multiply_adds(arguments | settings) == count


def test_an_instance_may_have_traits_that_its_class_lacks():
    backend = traits.Backend()
    assert not isinstance(backend, traits.Gemm)
    backend._traits = frozenset({traits.Gemm})
    assert isinstance(backend, traits.Gemm)
    assert not isinstance(backend, traits.ReLU)
    assert not isinstance(traits.Backend(), traits.Gemm)
