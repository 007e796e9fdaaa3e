"""A backend's own kernels run wherever their operations occur, and nothing else changes."""

from collections import Counter

import numpy as np
import pytest

import nativenn
from nativenn import Chain, Unsupported, models, nn, ops, optim, traits
from nativenn._dispatch.owners import is_one_complete_layer, owner
from nativenn._graph import passes
from nativenn.backends.native import NativeBackend
from nativenn.backends.numpy import NumpyBackend
from nativenn.ops import _passes
from nativenn.traits._kernel import HOOKS
from tests.bounds import assert_exact
from tests.graph.convnets import RandomNet
from tests.graph.programs import Program
from tests.graph.test_channels_last import results as network_results
from tests.graph.test_random_graphs import assert_alike
from tests.graph.test_random_graphs import results as program_results
from tests.ops.boxed import Boxed

NATIVE = NativeBackend()
KERNEL_HOOKS = [name for name, hook in HOOKS.items() if not hook.kernel.storage]


def counting(hooks, calls):
    """Return hooks that count their calls, and then do what native's do."""

    def hook_named(name):
        def hook(self, *args):
            calls[name] += 1
            return getattr(NATIVE, name)(*args)

        return hook

    return {name: hook_named(name) for name in hooks}


def as_subclass(hooks, calls):
    return type("Mine", (NativeBackend,), counting(hooks, calls))()


def as_chain(hooks, calls):
    """The first member has these hooks, and the others that their traits require."""
    needed = {HOOKS[name].kernel.trait for name in hooks}
    bases = [t for t in needed if not any(o is not t and issubclass(o, t) for o in needed)]
    bases.sort(key=lambda trait: trait.__name__)
    required = {name for trait in bases for name in trait.__abstractmethods__}
    return Chain(type("Mine", tuple(bases), counting({*hooks, *required}, calls)), "native")


layered = pytest.mark.parametrize("layer", [as_subclass, as_chain])


@pytest.mark.parametrize("name", ["native", "numpy", "reference", "torch"])
def test_a_built_in_backend_is_one_layer(name):
    if name == "torch":
        pytest.importorskip("torch")
    assert is_one_complete_layer(nativenn.get_backend(name))


def test_each_subclass_comes_before_its_base():
    class Older(NumpyBackend):
        def _conv2d_nhwc(self, *args): ...

    class Newer(Older):
        def _relu(self, *args): ...

    class Dense(Newer):
        """Its base has the trait's own body for this hook."""

        def _linear(self, *args): ...

    backend = Chain(Dense, "native")
    owners = [owner(backend, hook) for hook in ("_linear", "_relu", "_conv2d_nhwc", "_gemm")]
    assert [found.name for found in owners] == ["Dense", "Newer", "Older", "numpy"]
    assert [found.rank for found in owners] == sorted({found.rank for found in owners})


def encoder(**options):
    layers = [nn.TransformerEncoderLayer(2, 160, dropout=0.1), nn.Linear(80)]
    return nn.Model(layers, (6, 80), **options)


def resnet(**options):
    return models.resnet18(4, input_shape=(3, 32, 32), **options)


def rows_of(model, training):
    return model.profile(np.ones((2, *model.input_shape)), training=training).rows


@pytest.fixture
def few_runs(monkeypatch):
    monkeypatch.setattr("nativenn.nn._model.profile._MOST_RUNS", 1)


@layered
@pytest.mark.usefixtures("few_runs")
@pytest.mark.parametrize("training", [False, True])
@pytest.mark.parametrize("make", [resnet, encoder])
def test_a_kernel_that_a_model_never_uses_changes_nothing(make, training, layer):
    calls = Counter()
    plain, ours = (rows_of(make(backend=b), training) for b in (NATIVE, layer(["_sigmoid"], calls)))
    assert [(r.layer, r.kernel, r.inputs) for r in ours] == [
        (r.layer, r.kernel, r.inputs) for r in plain
    ]
    assert {row.backend for row in ours} <= {"native", "host"}
    assert not calls


@layered
@pytest.mark.usefixtures("few_runs")
@pytest.mark.parametrize(
    ("hook", "where"), [("_gemm", "fc"), ("_avg_pool2d", "avgpool"), ("_max_pool2d", "maxpool")]
)
def test_only_the_nodes_of_a_kernel_change(hook, where, layer):
    plain, ours = (rows_of(resnet(backend=b), False) for b in (NATIVE, layer([hook], Counter())))
    assert [row.layer.split()[0] for row in ours if row.backend == "Mine"] == [where]

    def others(rows):
        kept = (row for row in rows if row.kernel != "transpose")
        return [(row.layer, row.kernel) for row in kept if not row.layer.startswith(where)]

    assert others(ours) == others(plain)


def random_hooks(seed):
    """Return a few of the hooks that do one operation's work, and never another's."""
    fused = "nhwc", "winograd", "pack", "fused", "linear", "elementwise", "copy", "transpose", "3d"
    plain = [name for name in KERNEL_HOOKS if not any(part in name for part in fused)]
    common = ["_relu", "_add", "_mul", "_gemm", "_bias_add", "_batch_norm", "_conv2d_forward"]
    rng = np.random.default_rng(seed)
    hooks = {"_mul", "_reduce_sum", *rng.choice(plain, 8).tolist(), *rng.choice(common, 2).tolist()}
    # A backend may move its own sum into its own product, and its norm into its convolution.
    hooks = hooks - {"_add"} if "_gemm" in hooks else hooks | {"_add"}
    if any("batch" in name for name in hooks):
        return {name for name in hooks if "conv" not in name and "bias" not in name}
    return hooks


def results(seed, backend):
    return network_results(seed, backend) if seed % 2 else program_results(Program(seed), backend)


@layered
@pytest.mark.parametrize("seed", range(24))
def test_random_hooks_run_for_every_node_of_random_graphs(seed, layer, monkeypatch):
    """With no pass that fuses, each node is one call, so the counts say how many there are."""
    hooks, optimised, as_traced = random_hooks(seed), Counter(), Counter()
    found = results(seed, layer(hooks, optimised))
    generic = _passes.merge_common_subexpressions, _passes.remove_dead_code, _passes.fold_constants
    monkeypatch.setattr(passes, "PASSES", [p for p in passes.PASSES if p in generic])
    assert_alike(found, results(seed, layer(hooks, as_traced)))
    assert as_traced
    assert as_traced - optimised == Counter()


@layered
@pytest.mark.parametrize("seed", range(100, 112))
def test_any_set_of_hooks_gives_what_the_reference_does(seed, layer):
    rng = np.random.default_rng(seed)
    backend = layer(rng.choice(KERNEL_HOOKS, 25).tolist(), Counter())
    if seed % 2:
        assert_alike(*(program_results(Program(seed), b) for b in (backend, "reference")))
        return
    found = []
    for each in backend, "reference":
        net = RandomNet(seed, axes=1, steps=4)
        model = nn.Model(net, net.shape, backend=each, dtype="float64")
        x = np.random.default_rng(0).normal(size=(2, *net.shape))
        outputs = model.forward(x, training=True)
        found.append([model.backward(outputs, input_grad=True), *outputs, *model.predict(x)])
    assert_alike(*found)


class Picky(traits.ReLU):
    """Refuses odd lengths and NaN."""

    def _relu(self, out, x):
        if len(x) % 2 or np.isnan(x).any():
            raise Unsupported("not this one")
        out.fill(7)


def test_a_refusal_holds_for_that_call_alone():
    chain = Chain(Picky, "native")
    relu = nativenn.compile(ops.relu, backend=chain)
    for x, expected in [([1.0], [1]), ([1.0, 2], [7, 7]), ([np.nan, 2], [np.nan, 2])] * 2:
        assert_exact(relu(np.array(x)), expected)
    assert (chain.calls["relu", "Picky"], chain.calls["relu", "native"]) == (2, 4)


@pytest.mark.usefixtures("few_runs")
def test_a_profile_names_the_member_that_ran_each_node():
    model = nn.Model([nn.Linear(3), nn.ReLU()], 2, backend=Chain(Picky, "native"))
    for batch, expected in (1, "native"), (2, "Picky"):
        profile = model.profile(np.ones((batch, 2)))
        assert [(row.kernel, row.backend) for row in profile.rows] == [
            ("linear", "native"),
            ("relu", expected),
        ]
        assert expected in repr(profile)


def test_a_member_with_other_tensors_gets_copies(rng):
    class Boxes(Boxed):
        def _gemm(self, *args):
            raise Unsupported("no products")

    x, y = rng.normal(size=(4, 1, 28, 28)), [0, 1, 2, 3]
    found = []
    for backend in "native", Chain(Boxes, "native"), Chain(Picky, Boxes, "native"):
        model = nn.Model(
            [nn.Flatten(), nn.Linear(4), nn.Tanh()], x.shape[1:], backend=backend, dtype="float64"
        )
        nn.Trainer(model, nn.CrossEntropyLoss(), optim.Adam()).step(x, y)
        found.append([model.predict(x)])
    assert_alike(found[1], found[0])
    assert_alike(found[2], found[0])


def test_a_chain_keeps_the_alignment_of_a_later_member():
    chain = Chain(Picky, "native")
    assert all(chain.empty(n).ctypes.data % 64 == 0 for n in range(5000, 5020))


SMALL_TRAITS = (
    *(traits.Conv2d, traits.Gemm, traits.Sigmoid, traits.Mse, traits.Adam, traits.Softmax),
    *(traits.MaxPool2d, traits.PaddingCopy2d, traits.Add, traits.Copy, traits.CrossEntropy),
)


@pytest.mark.parametrize("make", [models.mlp, models.small_cnn])
def test_the_small_traits_train_the_small_networks(make, rng):
    whole = type("Whole", SMALL_TRAITS, {})
    hooks = [name for name in KERNEL_HOOKS if hasattr(whole, name) and not HOOKS[name].has_parts]
    small = type("Small", SMALL_TRAITS, counting(hooks, Counter()))
    x, y = rng.normal(size=(4, 1, 28, 28)), [0, 1, 2, 3]
    found = []
    for backend in small, "native":
        model = make(backend=backend, dtype="float64")
        trainer = nn.Trainer(model, nn.CrossEntropyLoss(), optim.Adam())
        found.append([np.array([trainer.step(x, y) for _ in range(2)]), model.predict(x)])
    assert_alike(*found)
