"""Data and weights as other libraries hand them over."""

import inspect
import pickle
import re
import subprocess
import sys

import numpy as np
import pytest
from safetensors.numpy import save_file

import nativenn
from nativenn import nn, optim
from tests.bounds import assert_exact
from tests.nn.support import assert_same_state

pytestmark = pytest.mark.filterwarnings("error::UserWarning")

X, Y = np.random.default_rng(0).normal(size=(20, 3)).clip(0), np.arange(20) % 2


def trainer(seed=0):
    model = nn.Model([nn.Linear(4), nn.BatchNorm(), nn.Linear(2)], 3, seed=seed)
    return nn.Trainer(model, nn.CrossEntropyLoss(), optim.Adam())


def trained(*data):
    (run := trainer()).fit(*data, batch_size=8)
    return run.model


@pytest.fixture
def frame():
    return pytest.importorskip("pandas").DataFrame(X, columns=[*"abc"])


@pytest.mark.parametrize("how", ["fit", "step", "stream"])
def test_columns_go_by_their_names_also_after_a_save(frame, how, tmp_path):
    run = trainer()
    run.fit([(frame, Y)]) if how == "stream" else getattr(run, how)(frame, Y)
    run.save(tmp_path / "run")
    run, turned = pickle.loads(pickle.dumps(nn.Trainer.load(tmp_path / "run"))), frame[[*"cba"]]
    model = run.model
    assert_exact(model.predict(frame), model.predict(X))
    for use in (model.predict, model.forward, lambda x: model.features(x, "0")["0"]):
        assert_exact(use(turned), use(X))
        with pytest.raises(ValueError, match=r"columns 'b', 'c', 'd', but .* on 'a', 'b', 'c'"):
            use(frame.set_axis([*"bcd"], axis=1))
        with pytest.warns(UserWarning, match=r"'d' from column 2 on, .* goes by their order"):
            assert_exact(use(frame.set_axis([*"abd"], axis=1)), use(X))
    assert run.evaluate(turned, Y) == run.evaluate([(turned, Y)]) == run.evaluate(X, Y)
    twin = pickle.loads(pickle.dumps(run))
    for each, x in (run, turned), (twin, frame):
        each.step(x, Y)
        each.fit([(x, Y)])
        each.fit(x, Y, validation=(x, Y))
    assert run.history == twin.history


def test_a_table_that_is_indexed_by_column():
    class Table:
        """As Arrow's, whose `columns` are the data."""

        shape, columns = X.shape, tuple(X.T)

        def __init__(self, names):
            self.column_names = [*names]

        def __getitem__(self, name):
            return self.columns[self.column_names.index(name)]

        def __array__(self, dtype=None, copy=None):
            return np.stack(self.columns, 1)

    model = trained(Table("abc"), Y)
    assert_same_state(model, trained(X, Y))
    assert_exact(model.predict(Table("cba")), model.predict(X[:, ::-1]))


def test_a_frame_among_several_inputs(frame):
    class Two(nn.Module):
        def forward(self, a, b):
            return a + b

    run = nn.Trainer(nn.Model(Two(), {"a": 3, "b": 3}), nn.MseLoss(), optim.Sgd())
    run.fit({"a": X, "b": frame}, X)
    found = run.model.predict({"a": frame[[*"cba"]], "b": frame[[*"acb"]]})
    assert_exact(found, run.model.predict({"a": X[:, ::-1], "b": X}))


@pytest.mark.parametrize("kind", ["csr_matrix", "coo_matrix", "csc_array"])
def test_a_sparse_matrix_trains_a_batch_at_a_time(kind, monkeypatch):
    sparse = pytest.importorskip("scipy.sparse")
    sizes = []
    for cls in (sparse.csr_matrix, sparse.csr_array):
        dense = cls.toarray
        monkeypatch.setattr(
            cls, "toarray", lambda m, dense=dense: sizes.append(m.shape[0]) or dense(m)
        )
    model = trained(x := getattr(sparse, kind)(X), Y)
    assert max(sizes) == 8
    assert_same_state(model, trained(X, Y))
    assert_exact(model.predict(x), model.predict(X))


def test_a_mask_is_never_dropped():
    masked, run = np.ma.masked_equal(X, 0), trainer()
    backend, output = run.model.backend, np.ones((20, 3), "float32")
    for given in (masked, list(masked), [list(row) for row in masked]):
        with pytest.raises(ValueError, match="masked values"):
            run.model.predict(given)
        with pytest.raises(ValueError, match="masked values"):
            nn.MseLoss()(backend, output, given)
    assert_exact(run.model.predict(list(np.ma.array(X))), run.model.predict(X))


def test_a_data_loader_without_a_length(torch):
    class Endless(torch.utils.data.IterableDataset):
        def __iter__(self):
            return zip(X, Y, strict=True)

    batches = [(X[i : i + 8], Y[i : i + 8]) for i in range(0, 20, 8)]
    assert_same_state(trained(torch.utils.data.DataLoader(Endless(), 8)), trained(batches))


def test_bfloat16_and_tensors_that_require_gradients(torch, tmp_path):
    from safetensors.torch import save_file

    state = {name: torch.tensor(a).bfloat16() for name, a in trained(X, Y).state_dict().items()}
    save_file(state, tmp_path / "half.safetensors")
    learning = {name: torch.nn.Parameter(t) for name, t in state.items()}
    for given in (state, learning, tmp_path / "half.safetensors"):
        (model := trainer(1).model).load_state_dict(given)
        for name, array in model.state_dict().items():
            assert_exact(array, state[name].float().numpy())
    assert_exact(model.predict(torch.tensor(X, requires_grad=True)), model.predict(X))


def test_a_state_dict_from_a_checkpoint_or_a_plain_file(tmp_path):
    (run := trainer()).fit(X, Y)
    run.save(tmp_path / "run")
    save_file(run.model.state_dict(), tmp_path / "plain")
    for name in ("run", "plain"):
        model = trainer(1).model
        assert model.load_state_dict(str(tmp_path / name)) == ([], [])
        assert_same_state(model, run.model)
    (tmp_path / "weights.pt").write_bytes(b"PK" + bytes(99))
    with pytest.raises(ValueError, match=r"weights\.pt.*not a safetensors file"):
        model.load_state_dict(tmp_path / "weights.pt")


def test_a_prefix_is_named_and_loading_nothing_is_not_silent():
    model = trainer().model
    wrapped = {f"module.{name}": array for name, array in model.state_dict().items()}
    with pytest.raises(ValueError, match=r"prefix 'module\.': remove it") as caught:
        model.load_state_dict(wrapped)
    assert "strict=False" not in str(caught.value)
    with pytest.warns(UserWarning, match=r"nothing was loaded.*'module\.'"):
        model.load_state_dict(wrapped, strict=False)
    with pytest.warns(UserWarning, match="nothing was loaded"):
        model.load_state_dict({"other": X}, strict=False)
    with pytest.raises(ValueError, match=r"prefix 'body\.': add it"):
        nn.Model({"body": list(model.layers)}, 3).load_state_dict(model.state_dict())


def test_a_progress_bar_leaves_the_start_method_open():
    code = (
        "import multiprocessing; from nativenn import nn, optim;"
        "trainer = nn.Trainer(nn.Model([nn.Linear(1)], 1), nn.MseLoss(), optim.Sgd());"
        "trainer.fit([[1]], [1], progress=True);"
        "multiprocessing.set_start_method('spawn')"
    )
    done = subprocess.run([sys.executable, "-c", code], capture_output=True, text=True)
    assert (done.returncode, "epoch 1" in done.stderr) == (0, True), done.stderr


def test_no_error_shows_a_private_class():
    public = [getattr(package, name) for package in (nn, optim) for name in package.__all__]
    wrong = [((), {"nonsense": 1}), ((), {}), ((1,) * 30, {}), ((nativenn.grad(abs),), {})]
    messages = []
    for cls in filter(inspect.isclass, public):
        for args, kwargs in wrong:
            try:
                cls(*args, **kwargs)
            except (TypeError, ValueError) as error:
                messages.append(str(error))
    assert len(messages) > 150
    assert [m for m in messages if re.search(r"\b_[A-Z]|BuiltInLoss|TracedLayer", m)] == []
