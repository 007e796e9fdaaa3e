"""Chain and CrossCheck."""

import copy
import pickle

import numpy as np
import pytest

import nativenn
from nativenn import Chain, Unsupported, nn, optim, traits
from nativenn.backends.numpy import NumpyBackend
from nativenn.check import CrossCheck, Mismatch, check_backend, list_cases
from nativenn.traits._kernel import KERNELS, TRAITS

base = NumpyBackend()


class Single(traits.Gemm):
    def _gemm(self, out, *rest):
        if out.dtype != np.float32:
            raise Unsupported("float32 only")
        base._gemm(out, *rest)


class Parts(traits.Bias, traits.Scale):
    _bias_add, _scale = staticmethod(base._bias_add), staticmethod(base._scale)


class Box:
    """A tensor that is no NumPy array, and never shares memory with the caller's."""

    def __init__(self, array):
        self.array, self.shape, self.dtype = array, array.shape, array.dtype

    def reshape(self, shape):
        return Box(self.array.reshape(shape))


class Boxed(traits.ReLU):
    def _empty(self, shape, dtype):
        return Box(np.empty(shape, dtype))

    def _asarray(self, array):
        return Box(np.array(array, order="C"))

    def _to_numpy(self, t):
        return t.array.copy()

    def _load(self, dst, data):
        base._load(dst.array, data)

    def _fill_scalar(self, dst, value):
        base._fill_scalar(dst.array, value)

    def _clone(self, t):
        return Box(t.array.copy())

    def _is_tensor(self, value):
        return isinstance(value, Box)

    def _is_contiguous(self, t):
        return True

    _is_writable = _is_contiguous

    def _overlaps(self, a, b):
        return np.may_share_memory(a.array, b.array)

    def _relu(self, out, x):
        base._relu(out.array, x.array)


def traits_of(backend):
    return {trait for trait in TRAITS if isinstance(backend, trait)}


def train_step(backend, rng):
    layers = [nn.Conv2d(4, 3), nn.BatchNorm(), nn.ReLU(), nn.MaxPool2d(2), nn.Flatten()]
    model = nn.Model([*layers, nn.Dropout(0.2), nn.Linear(3)], (1, 8, 8), backend=backend, seed=0)
    trainer = nn.Trainer(model, nn.CrossEntropyLoss(), optim.Adam())
    return trainer.step(rng.standard_normal((5, 1, 8, 8)), rng.integers(0, 3, 5))


def test_traits_are_exactly_those_of_the_members():
    assert traits_of(Chain(Single, Parts)) == {traits.Gemm, traits.Bias, traits.Scale}
    assert traits_of(Chain(Single, "numpy")) == set(TRAITS)
    assert traits_of(CrossCheck(Single, "numpy")) == {traits.Gemm}
    assert not hasattr(Chain(Single), "relu")


@pytest.mark.parametrize("clone", [copy.deepcopy, lambda x: pickle.loads(pickle.dumps(x))])
@pytest.mark.parametrize("kind", [Chain, CrossCheck])
def test_copies_work_and_count_on_their_own(kind, clone):
    backend, a = kind(Single, "numpy"), np.eye(2, dtype=np.float32)
    backend.matmul(a, a)
    twin = clone(backend)
    assert isinstance(twin, kind)
    assert (traits_of(twin), twin.name) == (traits_of(backend), backend.name)
    assert twin.calls == backend.calls
    twin.matmul(a, a)
    assert twin.calls != backend.calls


def test_linear_uses_the_first_members_gemm_and_falls_through():
    chain = Chain(Single, "numpy")
    for dtype in ("float32", "float64"):
        x, w, bias = (np.array(v, dtype) for v in ([[1, 2]], [[3, 4], [-5, 1]], [1, 1]))
        assert chain.linear(x, w, bias=bias, activation="relu").tolist() == [[12, 0]]
    assert chain.report().splitlines() == [
        "operation  backend  calls",
        "bias_add   numpy        2",
        "gemm       Single       1",
        "gemm       numpy        1",
        "relu       numpy        2",
    ]


def test_chain_says_why_no_member_can_run_a_call():
    with pytest.raises(Unsupported, match=r"matmul: .*Single: float32 only"):
        Chain(Single, Parts).matmul(np.eye(2), np.eye(2))
    with pytest.raises(ValueError, match="at least one"):
        Chain()


@pytest.mark.parametrize("first", [Parts, Boxed])
def test_chain_passes_the_checker(first):
    ops = ["load", "linear", "conv2d_forward", "adam_step", "split", "cross_entropy", "relu"]
    report = check_backend(Chain(first, "numpy"), against="numpy", ops=ops, quick=True, jobs=1)
    assert report.ok, str(report)


def test_a_subclass_of_chain_can_be_named_as_a_backend():
    class Whole(Chain):
        def __init__(self):
            super().__init__(Single, "numpy")

    assert traits_of(nativenn.get_backend(Whole)) == set(TRAITS)


def test_cross_check_returns_the_primarys_results():
    both = CrossCheck("native", "reference")
    assert np.isfinite(train_step(both, np.random.default_rng(0)))
    assert both.calls > 10
    assert 0 < both.worst_share <= 1
    assert both.worst_operation in both.report()
    x = np.linspace(-3, 3, 50, dtype=np.float32)
    assert both.tanh(x).tolist() == nativenn.get_backend("native").tanh(x).tolist()


def test_cross_check_names_the_first_operation_that_diverges(rng):
    class Off(NumpyBackend):
        def _conv2d_backward_filter(self, out, *rest):
            super()._conv2d_backward_filter(out, *rest)
            out[-1] *= 1.001

    with pytest.raises(Mismatch) as raised:
        train_step(CrossCheck(Off, "reference"), rng)
    assert str(raised.value).startswith("conv2d_backward_filter: Off differs from reference")
    assert "x=float32(5, 1, 8, 8)" in str(raised.value)
    assert "only the last slice along axis 0" in str(raised.value)


def test_cross_check_sees_a_changed_input_and_refuses_as_the_primary_does():
    class Greedy(NumpyBackend):
        def _add(self, dst, a):
            dst += a
            a[0] = 0

    both = CrossCheck(Greedy, "numpy")
    with pytest.raises(Mismatch, match="changed input: a"):
        both.add(np.ones(3), np.ones(3))
    with pytest.raises(TypeError, match="relu: x must be a tensor"):
        both.relu([1.0])


@pytest.mark.parametrize("op", [op for op, kernel in KERNELS.items() if not kernel.storage])
def test_cross_check_raises_no_false_alarm_on_the_checkers_cases(op):
    both, cases = CrossCheck("native", "numpy"), list_cases(op, quick=True, seed=5)
    with np.errstate(all="ignore"):
        for case in cases:
            getattr(both, op)(**case.arguments())
    assert both.calls > len(cases) / 2  # A call on empty tensors may reach no hook.


def test_cross_check_passes_the_checker():
    """Its handling of layouts, outputs and threads is the same for every kernel."""
    storage = [op for op, kernel in KERNELS.items() if kernel.storage]
    ops = [*storage, "relu", "gemm", "adam_step", "split", "cross_entropy"]
    both = CrossCheck("native", "numpy")
    report = check_backend(both, against="numpy", ops=ops, quick=True, seed=5, jobs=1)
    assert report.ok, str(report)


def test_cross_check_does_not_mind_what_an_unwritten_output_holds():
    signalling_nans = np.full(3, 0x7F800001, np.uint32).view(np.float32)
    result = CrossCheck("native", "numpy").relu(np.float32([-1, 0, 2]), out=signalling_nans)
    assert result.tolist() == [0, 0, 2]
