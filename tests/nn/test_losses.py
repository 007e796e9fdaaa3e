"""The losses, beside PyTorch's and at their edges."""

import copy
import math
import pickle

import numpy as np
import pytest

from nativenn import nn, ops, optim
from nativenn.backends.numpy import NumpyBackend
from tests.bounds import PRINTED, assert_exact, assert_rounded, assert_within
from tests.nn.support import SAME_FORMULA, assert_same_state, labelled, to_torch, torch_state

SHAPE = (6, 3, 4)
WEIGHTS = {3: [0.5, 2.0, 1.0], 4: [1.0, 0.0, 3.0, 0.5]}


def _cross_entropy(soft=False, weighted=False, axis=1, **options):
    classes = SHAPE[axis]
    options |= {"weight": WEIGHTS[classes]} if weighted else {}

    def targets(rng):
        if soft:
            return np.moveaxis(rng.dirichlet([1] * classes, (6, 12 // classes)), -1, axis)
        labels = rng.integers(classes, size=(6, 12 // classes))
        return np.where(rng.random(labels.shape) < 0.3, options.get("ignore_index", 1), labels)

    return "CrossEntropyLoss", {**options, "axis": axis}, targets


CASES = {
    "plain": _cross_entropy(),
    "last axis": _cross_entropy(axis=-1),
    "weight": _cross_entropy(weighted=True),
    "ignored class": _cross_entropy(ignore_index=0, axis=2),
    "smoothing": _cross_entropy(label_smoothing=0.2),
    "all": _cross_entropy(weighted=True, ignore_index=255, label_smoothing=0.1),
    "all, last axis": _cross_entropy(weighted=True, ignore_index=-1, label_smoothing=1.0, axis=-1),
    "probabilities": _cross_entropy(soft=True),
    "probabilities, all": _cross_entropy(soft=True, weighted=True, label_smoothing=0.3, axis=-1),
    "bce": ("BCEWithLogitsLoss", {}, lambda rng: rng.integers(2, size=SHAPE) * 1.0),
    "pos_weight": ("BCEWithLogitsLoss", {"pos_weight": WEIGHTS[4]}, lambda rng: rng.random(SHAPE)),
    "l1": ("L1Loss", {}, lambda rng: rng.normal(size=SHAPE)),
    "huber": ("HuberLoss", {"delta": 0.7}, lambda rng: rng.normal(size=SHAPE)),
    "mse": ("MSELoss", {}, lambda rng: rng.normal(size=SHAPE)),
}
every_case = pytest.mark.parametrize(("name", "options", "targets"), CASES.values(), ids=CASES)


def _theirs(torch, name, options, output, y):
    options = {k: torch.tensor(v).double() if type(v) is list else v for k, v in options.items()}
    axis, y = options.pop("axis", 1), torch.from_numpy(y)
    y = y.movedim(axis, 1) if y.ndim == output.ndim else y
    return getattr(torch.nn, name)(**options)(output.movedim(axis, 1), y)


def _trainer(loss, backend="numpy"):
    model = nn.Model([nn.Linear(4)], (3, 2), backend=backend, dtype="float64")
    return nn.Trainer(model, loss, optim.Sgd(0.3, momentum=0.5))


def _scorer(loss, shape, backend="numpy"):
    """Return a trainer whose outputs are its inputs."""
    return nn.Trainer(nn.Model([], shape, backend=backend), loss, optim.Sgd())


@every_case
def test_values_gradients_and_twenty_steps_match_pytorch(
    torch, backend, name, options, targets, rng
):
    loss = getattr(nn, name)(**options)
    output, y = torch.from_numpy(3 * rng.normal(size=SHAPE)).requires_grad_(), targets(rng)
    expected = _theirs(torch, name, options, output, y)
    value, grad = loss(backend, output.detach().numpy(), y)
    assert_within(value, expected.item(), SAME_FORMULA)
    assert_within(grad, torch.autograd.grad(expected, output)[0], SAME_FORMULA)

    trainer = _trainer(loss, backend)
    twin = to_torch(torch, trainer.model, torch.nn.Sequential(torch.nn.Linear(2, 4)))
    optimizer = torch.optim.SGD(twin.parameters(), 0.3, momentum=0.5)
    for _ in range(20):
        x, y = rng.normal(size=(6, 3, 2)), targets(rng)
        expected = _theirs(torch, name, options, twin(torch.from_numpy(x)), y)
        optimizer.zero_grad()
        expected.backward()
        optimizer.step()
        assert_within(trainer.step(x, y), expected.item(), SAME_FORMULA)
    assert_same_state(trainer.model, torch_state(twin), SAME_FORMULA)


@every_case
def test_a_sample_weight_is_a_number_of_repeats_however_batches_are_cut(
    name, options, targets, rng
):
    x, y, repeats = rng.normal(size=(6, 3, 2)), targets(rng), np.array([0, 0, 3, 1, 0, 2])
    weighted, repeated = (_trainer(getattr(nn, name)(**options)) for _ in range(2))
    weighted.accumulate = 3
    history = weighted.fit(x, y, batch_size=2, epochs=2, sample_weight=repeats / 7)
    many = x.repeat(repeats, 0), y.repeat(repeats, 0)
    assert_same_state(history, repeated.fit(*many, epochs=2), SAME_FORMULA)
    assert_same_state(weighted.model, repeated.model, SAME_FORMULA)
    results = weighted.evaluate(x, y, batch_size=2, sample_weight=repeats)
    assert_same_state(results, repeated.evaluate(*many), SAME_FORMULA)
    mixed = [(x[2:3], y[2:3], [3]), (many[0][3:], many[1][3:])]
    assert_same_state(weighted.evaluate(mixed), results, SAME_FORMULA)


def test_ignored_labels_with_weights_and_smoothing(backend):
    loss = nn.CrossEntropyLoss(weight=[1, 2, 4], ignore_index=255, label_smoothing=0.1)
    logits = np.array([[1, 2, 3], [0, 0, 5], [2, 0, 1]], float)
    for kind in (np.uint8, np.float32):
        for logits[1] in ([0, 0, 5], -np.inf, np.nan):
            value, grad = loss(backend, logits, np.array([0, 255, 2], kind))
            assert_within(value, 1.564889, PRINTED)
            assert_exact(grad[1], [0, 0, 0])
    value, grad = loss(backend, logits, [255] * 3)
    assert math.isnan(value)
    assert_exact(grad, np.zeros((3, 3)))


def test_a_batch_with_every_label_ignored_is_skipped():
    def trainer():
        model = nn.Model([nn.Linear(3), nn.BatchNorm(), nn.Dropout()], 4, backend="numpy")
        return nn.Trainer(model, nn.CrossEntropyLoss(ignore_index=9), optim.AdamW())

    (x, y), skipping, plain = labelled(8), trainer(), trainer()
    batches, blank = [(x[:4], y[:4]), (x[4:], y[4:])], (x[:4], [9] * 4)
    assert math.isnan(skipping.step(*blank))
    assert skipping.fit([batches[0], blank, batches[1]]) == plain.fit(batches)
    assert np.isnan(list(skipping.evaluate(*blank).values())).all()
    with pytest.raises(ValueError, match="no sample counts"):
        skipping.fit(*blank)
    assert_same_state(skipping.model, plain.model)
    assert skipping.optimizer.steps == 2


def test_a_nan_sample_stops_training_though_it_has_no_weight(backend):
    trainer = _trainer(nn.L1Loss(), backend)
    x = np.ones((2, 3, 2)) * [[[1]], [[np.nan]]]
    with pytest.raises(nn.NonFiniteLoss):
        trainer.step(x, np.ones((2, 3, 4)), sample_weight=[1, 0])


def test_zero_times_minus_infinity(backend, dtype):
    logits = np.array([[-np.inf, 0, 1]], dtype)
    value, grad = nn.CrossEntropyLoss()(backend, logits, [[0, 0.25, 0.75]])
    assert_within(value, 0.563262, PRINTED)
    assert_within(grad, [[0, 0.018941, -0.018941]], PRINTED)
    smooth = nn.CrossEntropyLoss(weight=[0, 1, 1], label_smoothing=0.75)
    assert_within(smooth(backend, logits, [2])[0], 0.484946, PRINTED)


def test_pos_weight_does_not_overflow(backend, dtype):
    loss = nn.BCEWithLogitsLoss(pos_weight=3)
    cases = [(0, 0, 0.693147, 0.5), (-200, 1, 600, -3), (200, 0, 200, 1), (np.inf, 1, 0, 0)]
    for logit, target, term, slope in cases:
        value, grad = loss(backend, np.array([logit], dtype), [target])
        assert_within([value, *grad], [term, slope], PRINTED)
    assert_rounded(loss(backend, np.array([40], dtype), [1])[0], 3 * math.exp(-40), dtype=dtype)


def test_the_last_axis_takes_the_fused_kernel(rng):
    class Noting(NumpyBackend):
        def _cross_entropy(self, grad, logits, labels):
            shapes.append(logits.shape)
            return super()._cross_entropy(grad, logits, labels)

    shapes = []
    _trainer(nn.CrossEntropyLoss(axis=-1), Noting()).step(np.ones((6, 3, 2)), np.ones((6, 3, 1)))
    assert shapes == [(18, 4)]


def test_accuracy_comes_with_every_classification_loss():
    logits = [[[2, 1], [0, 1], [np.nan, 0], [1, 0]]]
    ignoring = _scorer(nn.CrossEntropyLoss(axis=-1, ignore_index=7, weight=[1, 9]), (4, 2))
    assert ignoring.evaluate(logits, [[0, 0, 0, 7]])["accuracy"] == 1 / 3
    soft = _scorer(nn.CrossEntropyLoss(), 2).evaluate(logits[0], [[0.6, 0.4]] * 4)
    assert soft["accuracy"] == 2 / 4
    binary = _scorer(nn.BCEWithLogitsLoss(), 1)
    column = [[1], [-1], [0], [2], [np.nan], [np.nan]]
    assert binary.evaluate(column, [0.9, 0, 0.5, 0.5, 0, 1])["accuracy"] == 3 / 6
    assert binary.evaluate(column[:2], [True, True], sample_weight=[3, 1])["accuracy"] == 3 / 4
    assert _scorer(nn.HuberLoss(), 1).evaluate([[1], [5]], [1, 2]) == {"loss": 1.25}


@pytest.mark.parametrize(
    ("make", "error", "message"),
    [
        (lambda: nn.CrossEntropyLoss(weight=[1, -1]), ValueError, "weight holds -1.0"),
        (lambda: nn.CrossEntropyLoss(weight=[0, 0]), ValueError, "nothing above 0"),
        (lambda: nn.CrossEntropyLoss(weight=2), ValueError, r"has shape \(\)"),
        (lambda: nn.CrossEntropyLoss(weight="balanced"), TypeError, "real numbers"),
        (lambda: nn.CrossEntropyLoss(ignore_index=0.5), TypeError, "must be an integer"),
        (lambda: nn.CrossEntropyLoss(label_smoothing=1.5), ValueError, "from 0 to 1"),
        (lambda: nn.CrossEntropyLoss(axis=0), ValueError, "counts the samples"),
        (lambda: nn.BCEWithLogitsLoss(pos_weight=np.nan), ValueError, "pos_weight holds nan"),
        (lambda: nn.HuberLoss(0), ValueError, "delta is 0"),
        (lambda: setattr(nn.HuberLoss(), "delta", 2), AttributeError, "make a new loss"),
    ],
)
def test_wrong_settings_are_refused(make, error, message):
    with pytest.raises(error, match=message):
        make()


@pytest.mark.parametrize(
    ("loss", "y", "message"),
    [
        (nn.CrossEntropyLoss(weight=[1, 2]), [0, 1], "weight has 2 entries, but .* 3 classes"),
        (nn.CrossEntropyLoss(ignore_index=9), [9, 8], "label 8 is out of range"),
        (nn.CrossEntropyLoss(ignore_index=-1), np.uint8([0, 255]), "label 255 is out of range"),
        (nn.CrossEntropyLoss(ignore_index=0), np.eye(2, 3), "ignore_index needs labels"),
        (nn.CrossEntropyLoss(axis=-2), [0, 1], "no axis -2"),
        (nn.CrossEntropyLoss(), [[1, 0, 0], [2, -1.0, 0]], "probability is -1.0"),
        (nn.BCEWithLogitsLoss(), [[0, 0, 0], [1, -1, 1]], "target is -1, but .* from 0 to 1"),
        (nn.BCEWithLogitsLoss(pos_weight=[1, 2]), np.eye(2, 3), r"pos_weight has shape \(2,\)"),
        (nn.L1Loss(), [0, 1], r"L1Loss: the targets have shape \(\d,\)"),
    ],
)
def test_wrong_targets_are_refused_before_training(loss, y, message):
    trainer = _scorer(loss, 3)
    with pytest.raises(ValueError, match=message):
        trainer.fit(np.ones((2, 3)), y, batch_size=1, shuffle=False)
    assert trainer.optimizer.steps == 0


def test_a_loss_is_a_value_that_keeps_its_own_weights():
    weight = np.array([1.0, 2.0])
    loss = nn.CrossEntropyLoss(weight=weight, axis=-1)
    weight[0] = 5
    with pytest.raises(ValueError, match="read-only"):
        loss.weight[1] = 5
    assert repr(loss) == "CrossEntropyLoss(weight=array([1., 2.]), axis=-1)"
    assert len({loss, copy.deepcopy(loss), pickle.loads(pickle.dumps(loss))}) == 1
    assert loss != nn.CrossEntropyLoss(weight=weight, axis=-1)
    assert (loss.axis, loss.ignore_index, nn.MSELoss()) == (-1, None, nn.MseLoss())


def test_a_subclass_cannot_show_one_setting_and_compute_with_another():
    class Wide(nn.HuberLoss):
        def __init__(self):
            super().__init__(delta=2)

    assert _scorer(Wide(), 1).step([[5]], [0]) == 8
    with pytest.raises(AttributeError, match="make a new loss"):
        Wide().delta = 3
    with pytest.raises(TypeError, match=r"delta is a setting .* super\(\).__init__"):
        type("Wider", (Wide,), {"delta": 3})


def test_a_new_loss_never_gets_the_plan_of_one_that_is_gone():
    trainer = _scorer(nn.L1Loss(), 1)
    for delta in range(1, 20):
        trainer.loss = None
        trainer.loss = nn.HuberLoss(delta)
        expected = delta * (50 - delta / 2)
        assert trainer.step([[50]], [0]) == trainer.evaluate([[50]], [0])["loss"] == expected


@pytest.mark.parametrize(
    ("loss", "kernels"),
    [
        (nn.CrossEntropyLoss(), ["_cross_entropy"]),
        (nn.loss(ops.cross_entropy), ["_cross_entropy"]),
        (nn.MseLoss(), ["_mse", "_scaled_diff"]),
    ],
)
def test_a_plain_loss_and_its_gradient_are_its_kernels_alone(loss, kernels):
    def noting(hook):
        def run(self, *args):
            calls.append(hook)
            return getattr(NumpyBackend, hook)(self, *args)

        return run

    hooks = ("_cross_entropy", "_mse", "_scaled_diff", "_elementwise", "_elementwise_chain")
    calls, backend = [], type("Noting", (NumpyBackend,), {hook: noting(hook) for hook in hooks})()
    trainer = nn.Trainer(nn.Model([nn.Linear(3)], 4, backend=backend), loss, optim.Sgd())
    x, y = labelled()
    trainer.step(x, x[:, :3] if "_mse" in kernels else y)
    assert calls == kernels
