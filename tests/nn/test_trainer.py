"""`Trainer`, the losses, and data as people have it."""

import collections
import math
import sys
import tracemalloc

import numpy as np
import pytest

from nativenn import nn, optim
from tests.bounds import assert_exact, assert_within
from tests.nn.support import SAME_FORMULA, assert_same_state, classifier, labelled


class Lazy:
    """An array-like that takes ascending indices only, and notes what is read."""

    def __init__(self, array):
        self.array, self.shape, self.reads = array, array.shape, []

    def __getitem__(self, rows):
        assert np.all(np.diff(rows) > 0)
        self.reads.append(rows.tolist())
        return self.array[rows]


def test_fit_learns_and_carries_on(backend):
    trainer, (x, y) = classifier(backend), labelled(60)
    first = trainer.fit(x, y, epochs=2, batch_size=16, validation=(x, y))
    history = trainer.fit(x, y, epochs=13, batch_size=16, validation=(x, y))
    assert trainer.epoch == 15
    assert history == trainer.history
    assert {name: values[:2] for name, values in history.items()} == first
    assert list(history) == ["loss", "val_loss", "val_accuracy"]
    assert history["loss"][-1] < history["loss"][0] / 2
    assert history["val_accuracy"][-1] == np.mean(trainer.model.predict(x).argmax(1) == y) > 0.85


def test_each_epoch_sees_every_sample_once_in_a_new_order():
    x, y = labelled(10)
    lazy = Lazy(x)
    classifier().fit(lazy, y, epochs=2, batch_size=4)
    first, second = lazy.reads[-6:-3], lazy.reads[-3:]
    assert first != second
    for epoch in (first, second):
        assert [len(rows) for rows in epoch] == [4, 4, 2]
        assert sorted(np.concatenate(epoch)) == list(range(10))


def test_means_weigh_batches_by_their_size():
    x, y = labelled(10)
    model = nn.Model([nn.Linear(3)], 4, backend="numpy", dtype="float64")
    trainer = nn.Trainer(model, nn.CrossEntropyLoss(), optim.Sgd(lr=0))
    whole = trainer.step(x, y)
    assert_within(trainer.fit(x, y, batch_size=7)["loss"], [whole], SAME_FORMULA)
    assert_within(trainer.evaluate(x, y, batch_size=3)["loss"], whole, SAME_FORMULA)


def test_a_stream_trains_like_arrays_in_order():
    x, y = labelled(10)
    batches = [(x[:6], y[:6]), (x[:0], y[:0]), [x[6:], y[6:]]]
    arrays, stream = classifier(), classifier()
    expected = arrays.fit(x, y, epochs=2, batch_size=6, shuffle=False, validation=[x, y])
    assert stream.fit(batches, epochs=2, validation=[(x, y)]) == expected
    assert_same_state(stream.model, arrays.model)
    used_up = iter(batches)
    with pytest.raises(TypeError, match="one epoch uses up"):
        stream.fit(used_up, epochs=2)
    stream.fit(used_up)
    with pytest.raises(ValueError, match="no samples"):
        stream.fit(used_up)
    assert stream.epoch == 3


def test_segmentation_accuracy_counts_pixels():
    trainer = nn.Trainer(nn.Model([], (2, 2), backend="numpy"), nn.CrossEntropyLoss(), optim.Sgd())
    logits = [[[1, 0], [0, 1]], [[1, 1], [0, 0]]]
    assert trainer.evaluate(logits, [[0, 1], [0, 1]])["accuracy"] == 0.75


def test_losses_match_pytorch(backend, torch, rng):
    output = torch.from_numpy(rng.normal(size=(3, 4, 2))).requires_grad_()
    for ours, theirs, target in [
        (nn.MseLoss(), torch.nn.MSELoss(), rng.normal(size=(3, 4, 2))),
        (nn.CrossEntropyLoss(), torch.nn.CrossEntropyLoss(), rng.integers(4, size=(3, 2))),
    ]:
        expected = theirs(output, torch.from_numpy(target))
        value, grad = ours(backend, output.detach().numpy(), target)
        assert_within(value, expected.item(), SAME_FORMULA)
        assert_within(grad, torch.autograd.grad(expected, output)[0], SAME_FORMULA)


def test_regression_takes_a_vector_for_one_column_but_never_broadcasts():
    trainer = nn.Trainer(nn.Model([], 1, backend="numpy"), nn.MseLoss(), optim.Sgd())
    assert trainer.evaluate([[1], [2]], np.array([1, 4], np.uint8)) == {"loss": 2.0}
    with pytest.raises(ValueError, match=r"shape \(2, 2\), but the output has \(2, 1\)"):
        trainer.step([[1], [2]], [[1, 1], [2, 2]])


@pytest.mark.filterwarnings("ignore::RuntimeWarning")
@pytest.mark.parametrize("poison", [np.nan, np.inf])
def test_a_nan_loss_stops_before_anything_is_spoilt(backend, poison):
    x, y = labelled(8)
    bad = x.copy()
    bad[5, 1] = poison
    stopped, clean = classifier(backend), classifier(backend)
    with pytest.raises(nn.NonFiniteLoss, match="loss is NaN at step 2"):
        stopped.fit(bad, y, batch_size=4, shuffle=False)
    clean.step(x[:4], y[:4])
    assert_same_state(stopped.model, clean.model)
    assert (stopped.epoch, stopped.history) == (0, {})
    assert math.isnan(stopped.step(x[:0], y[:0]))
    assert stopped.fit(x, y, batch_size=4) == clean.fit(x, y, batch_size=4)


def test_progress_is_shown_only_on_request(capsys):
    x, y = labelled()
    trainer = classifier()
    trainer.fit(x, y)
    assert capsys.readouterr() == ("", "")
    trainer.fit(x, y, batch_size=8, validation=(x, y), progress=True)
    shown = capsys.readouterr().err
    assert all(text in shown for text in ("epoch 2", "4/4", "val_accuracy="))


def _memory_map(array, folder):
    np.save(folder / f"{array.ndim}.npy", array)
    return np.load(folder / f"{array.ndim}.npy", mmap_mode="r")


def _pandas(array, convert=lambda frame: frame):
    pandas = pytest.importorskip("pandas")
    kind = pandas.Series if array.ndim == 1 else pandas.DataFrame
    return convert(kind(array, index=np.arange(len(array))[::-1] + 5))


FORMS = {
    "lists": lambda a, _: a.tolist(),
    "list of arrays": lambda a, _: list(a),
    "deque": lambda a, _: collections.deque(a.tolist()),
    "uint8": lambda a, _: a.astype(np.uint8),
    "uint64": lambda a, _: a.astype(np.uint64),
    "big-endian": lambda a, _: a.astype(">i2"),
    "float16": lambda a, _: a.astype(np.float16),
    "column": lambda a, _: a.reshape(len(a), -1),
    "reversed view": lambda a, _: np.asfortranarray(a[::-1])[::-1],
    "memory map": _memory_map,
    "lazy": lambda a, _: Lazy(a),
    "pandas": lambda a, _: _pandas(a),
    "pandas, nullable": lambda a, _: _pandas(a, lambda frame: frame.convert_dtypes()),
    "torch": lambda a, _: pytest.importorskip("torch").from_numpy(a),
}


@pytest.mark.parametrize("form", FORMS.values(), ids=FORMS)
def test_data_in_any_form_trains_alike(form, rng, tmp_path):
    x, y = rng.integers(0, 256, (10, 4)), rng.integers(3, size=10)
    plain, other = classifier(), classifier()
    floats = x.astype(np.float32), y
    given = form(x, tmp_path), form(y, tmp_path)
    options = {"epochs": 2, "batch_size": 4}
    expected = plain.fit(*floats, validation=floats, **options)
    assert other.fit(*given, validation=given, **options) == expected
    assert_exact(other.model.predict(given[0]), plain.model.predict(floats[0]))
    if not isinstance(given[0], Lazy):
        assert other.step(*given) == plain.step(*floats)


@pytest.mark.parametrize("form", ["uint8", "memory map", "list of arrays", "pandas"])
def test_a_data_set_is_never_converted_whole(form, tmp_path):
    pixels, y = np.ones((4000, 1000), np.uint8), np.zeros(4000)
    x = FORMS[form](pixels, tmp_path)
    model = nn.Model([nn.Linear(2)], 1000, backend="numpy")
    trainer = nn.Trainer(model, nn.CrossEntropyLoss(), optim.Sgd())
    trainer.step(pixels[:1], y[:1])
    tracemalloc.start()
    try:
        trainer.fit(x, y, validation=(x, y))
        model.predict(x)
        _, peak = tracemalloc.get_traced_memory()
    finally:
        tracemalloc.stop()
    assert peak < pixels.nbytes


X, Y = labelled(6)


@pytest.mark.parametrize(
    ("x", "y", "error", "message"),
    [
        (X, Y[:5], ValueError, "x has 6 samples, but y has 5"),
        (X, [0, 0, 0, 0, 0, 3], ValueError, "label 3 is out of range.*0 to 2"),
        (X, [0, 0, 0, 0, 0, -1], ValueError, "label -1 is out of range"),
        (X, np.full(6, 2**63, np.uint64), ValueError, "label 9223372036854775808 is out"),
        (X, [0, 0, 0, 0, 0, 1e30], ValueError, "label 1e.30 is out of range"),
        (X, [0, 0, 0, 0, 0, 1.5], ValueError, "1.5, but must be a whole number"),
        (X, [0, 0, 0, 0, 0, np.nan], ValueError, "nan, but must be a whole number"),
        (X, np.eye(3, dtype=int)[Y], ValueError, "one-hot"),
        (X, list("abcabc"), TypeError, "real numbers"),
        (X, 1, ValueError, "single number"),
        (X[:, :3], Y, ValueError, r"built for \(4,\)"),
        (X + 0j, Y, TypeError, "real numbers"),
        (np.ma.masked_all((6, 4)), Y, ValueError, "masked"),
        (None, Y, TypeError, "real numbers"),
    ],
)
def test_bad_data_is_refused_before_any_training(x, y, error, message):
    trainer = classifier()
    for attempt in (
        lambda: trainer.fit(x, y, batch_size=1, shuffle=False),
        lambda: trainer.fit(X, Y, validation=(x, y)),
        lambda: trainer.step(x, y),
        lambda: trainer.evaluate(x, y),
    ):
        with pytest.raises(error, match=message):
            attempt()
    assert_same_state(trainer.model, classifier().model)


def test_bad_calls_are_refused():
    trainer = classifier()
    for call, error, message in [
        (lambda: trainer.fit(X), TypeError, "y is missing"),
        (lambda: trainer.fit([X]), TypeError, "must be a pair"),
        (lambda: trainer.fit(X[:0], Y[:0]), ValueError, "is empty"),
        (lambda: trainer.fit(X, Y, batch_size=0), ValueError, "batch_size is 0"),
        (lambda: trainer.fit(X, Y, epochs=1.5), TypeError, "epochs must be an integer"),
        (lambda: trainer.fit(X, Y, validation=0.2), TypeError, "validation"),
        (lambda: trainer.step([[1, 2, 3, 4], [1]], [0, 0]), ValueError, "not a regular array"),
        (lambda: nn.Trainer(trainer.model, nn.MseLoss, optim.Sgd()), TypeError, "loss must be"),
        (lambda: nn.Trainer(trainer.model, nn.MseLoss(), "adam"), TypeError, "optimizer must be"),
        (lambda: classifier(comm=object()), TypeError, "mpi4py communicator"),
    ]:
        with pytest.raises(error, match=message):
            call()


def test_a_text_column_is_named():
    frame = _pandas(X).assign(city="Oslo")
    with pytest.raises(TypeError, match="column 'city'"):
        classifier().model.predict(frame)


def test_ctrl_c_within_a_pass_keeps_the_last_finished_step():
    def interrupted(backend, output, target):
        raise KeyboardInterrupt

    stopped, clean = classifier(), classifier()
    stopped.fit(X, Y), clean.fit(X, Y)
    stopped.loss = interrupted
    with pytest.raises(KeyboardInterrupt):
        stopped.fit(X, Y)
    stopped.loss = clean.loss
    assert stopped.fit(X, Y) == clean.fit(X, Y)
    assert_same_state(stopped.model, clean.model)


def test_memory_stays_flat_over_ten_thousand_steps():
    model = nn.Model([nn.Linear(4), nn.BatchNorm(), nn.ReLU(), nn.Dropout(), nn.Linear(3)], 4)
    trainer, steps = nn.Trainer(model, nn.CrossEntropyLoss(), optim.Adam()), 10_000
    trainer.step(X, Y)
    before = sys.getallocatedblocks()
    for _ in range(steps):
        trainer.step(X, Y)
    # The interpreter's free lists fill a little; one object kept by each step would add `steps`.
    assert sys.getallocatedblocks() - before < steps / 10
