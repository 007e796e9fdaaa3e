"""What the built-in backends have in common, and what a backend of one's own can rely on."""

import functools
import inspect
import itertools
import sys

import numpy as np
import pytest

import nativenn
from nativenn import traits
from nativenn.backends.native import NativeBackend
from nativenn.traits._kernel import HOOKS, KERNELS, TRAITS
from tests.bounds import assert_exact
from tests.ops.boxed import Box, Boxed
from tests.ops.examples import (
    NAMES,
    REFERENCE,
    example,
    inputs,
    mapped,
    operations,
    replaced,
    results_of,
    run,
    tensors,
    with_out,
)
from tests.ops.helpers import assert_all_exact, assert_all_rounded
from tests.ops.layouts import backwards, read_only

TRAIT_HOOKS = [name for name, hook in HOOKS.items() if not hook.kernel.storage]


def test_backend_has_every_trait_and_leaves_no_hook_unsupported(backend):
    for trait in TRAITS:
        assert isinstance(backend, trait)
    for hook in TRAIT_HOOKS:
        if getattr(type(backend), hook) is HOOKS[hook].default:
            assert HOOKS[hook].has_parts, hook


def test_hooks_have_the_signatures_of_their_traits(backend):
    def signature(function):
        found = inspect.signature(function).parameters.values()
        return [(p.name, p.kind, p.default) for p in found]

    for hook in TRAIT_HOOKS:
        assert signature(getattr(type(backend), hook)) == signature(HOOKS[hook].default), hook


@operations()
def test_backend_implements_hooks_only(backend, op):
    assert inspect.unwrap(getattr(type(backend), op)) is KERNELS[op].method


@pytest.mark.parametrize("op", [name for name, kernel in KERNELS.items() if kernel.hook])
def test_overriding_a_public_method_is_refused_with_the_name_of_its_hook(op):
    kernel = KERNELS[op]
    wrapper = functools.wraps(kernel.method)(lambda self, *args, **kwargs: None)
    message = f"Mine overrides the public method {op}.* define {kernel.hook} "
    for base in (kernel.trait, NativeBackend, nativenn.Chain):
        with pytest.raises(TypeError, match=message):
            type("Mine", (base,), {op: wrapper})
    mixins = [type("Mixin", (), {op: wrapper})]
    if not kernel.storage:
        mixins.append(type("Mixin", (traits.Backend,), {op: wrapper}))
    for mixin, base in itertools.product(mixins, (kernel.trait, NativeBackend)):
        with pytest.raises(TypeError, match=f"{op} through Mixin.* {kernel.hook} "):
            type("Mine", (mixin, base), {})


def test_a_method_that_replaces_no_hook_is_allowed():
    class Mine(traits.ReLU):
        scale = 2.0  # It lacks the trait Scale.

        def zeros(self, shape, dtype="float32"):
            return np.zeros(shape, dtype)

        def _relu(self, out, x):
            np.maximum(x, 0, out=out)

    assert_exact(Mine().relu(Mine().zeros(2)), [0, 0])
    assert type("Both", (type("Mixin", (), {}), NativeBackend), {})().name == "Both"


def test_reference_defines_the_fused_operations_itself():
    for hook in TRAIT_HOOKS:
        assert getattr(type(REFERENCE), hook) is not HOOKS[hook].default, hook


def test_no_backend_runs_the_code_of_another(backend):
    packages = set()

    def note(frame, event, arg):
        packages.add(tuple(frame.f_globals.get("__name__", "").split(".")[:3]))

    calls = [(op, example(op)) for op in NAMES]
    sys.setprofile(note)
    try:
        for op, args in calls:
            run(backend, op, args)
    finally:
        sys.setprofile(None)
    assert {p[2] for p in packages if p[:2] == ("nativenn", "backends")} == {backend.name}


def test_partial_backend_has_only_its_traits():
    class OnlyReLU(traits.ReLU):
        def _relu(self, out, x):
            np.maximum(x, 0, out=out)

    backend, x = OnlyReLU(), np.array([-1.0, 2.0])
    assert_exact(backend.relu(x), [0, 2])
    assert (backend.name, repr(backend)) == ("OnlyReLU", "<OnlyReLU backend>")
    assert [trait for trait in TRAITS if isinstance(backend, trait)] == [traits.ReLU]
    with pytest.raises(nativenn.Unsupported, match="OnlyReLU has no relu_grad"):
        backend.relu_grad(x, x)
    with pytest.raises(TypeError, match="abstract"):
        type("Lacking", (traits.Gemm,), {})()


@operations()
def test_backend_with_its_own_tensor_type(op):
    backend, expected = Boxed(), run(REFERENCE, op, example(op))
    for args in (example(op), with_out(op)):
        for name, t in inputs(op, args).items():
            args = replaced(args, name, backwards(t))
        boxes = mapped(args, Box)
        result = mapped(getattr(backend, op)(**boxes), backend.to_numpy, Box)
        assert_all_rounded(results_of(op, args, result), expected, "float64")
    name, t = next(iter(tensors(args).items()))
    with pytest.raises(TypeError, match="must be a tensor"):
        getattr(backend, op)(**replaced(boxes, name, t))


def test_storage_and_refusals_with_its_own_tensor_type():
    backend = Boxed()
    t = backend.zeros((2, 2))
    backend.load(t, [[1, 2], [3, 4]])
    made = [backend.resize_buffer(t, 5), backend.asarray([1, 2], "float64"), backend.asarray(t)]
    assert all(type(box) is Box for box in made)
    assert_all_exact(map(backend.to_numpy, made), [[1, 2, 3, 4, 0], [1, 2], [[1, 2], [3, 4]]])
    assert_exact(backend.to_numpy(backend.matmul(t, t, out=t)), [[7, 10], [15, 22]])
    for layout, rule in [(read_only, "writable"), (backwards, "contiguous")]:
        with pytest.raises(ValueError, match=rule):
            backend.relu(t, out=Box(layout(np.ones((2, 2), "float32"))))
