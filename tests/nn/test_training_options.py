"""Clipping, accumulation, metrics, sample weights and early stopping, and resuming them."""

import copy
import pickle
import signal
from pathlib import Path

import numpy as np
import pytest
from safetensors.numpy import load_file

from nativenn import nn, ops, optim, traits
from nativenn.backends.numpy import NumpyBackend
from tests.bounds import assert_exact, assert_rounded, assert_within
from tests.nn.support import (
    SAME_FORMULA,
    assert_same_state,
    classifier,
    labelled,
    to_torch,
    torch_state,
)
from tests.nn.test_faults import Troubled
from tests.nn.test_format_2 import description, rewrite
from tests.nn.tuning import mean_output, padded, tuned

# Saved in a run with patience, with a batch gathered. Its metadata holds the run's last history.
TRAINER_2 = Path(__file__).with_name("trainer2.safetensors")
X, Y, W = padded(22)
METRICS = {"mean": mean_output}
# These labels are wrong, so their loss soon rises.
PATIENT = {"batch_size": 4, "sample_weight": W, "patience": 3}
PATIENT["validation"] = X[Y == 1], Y[Y == 1] + 1


def _stateful(backend="numpy"):
    return tuned(backend, [nn.BatchNorm(), nn.Dropout(0.2)], accumulate=3, metrics=METRICS)


@pytest.fixture
def path(tmp_path):
    return tmp_path / "trainer.safetensors"


@pytest.mark.parametrize("accumulate", [1, 3])
def test_clipping_follows_pytorch(torch, backend, accumulate):
    model = nn.Model([nn.Linear(5), nn.Tanh(), nn.Linear(3)], 4, backend=backend, dtype="float64")
    layers = torch.nn.Linear(4, 5), torch.nn.Tanh(), torch.nn.Linear(5, 3)
    twin = to_torch(torch, model, torch.nn.Sequential(*layers))
    options = {"clip_norm": 0.4, "accumulate": accumulate}
    trainer = nn.Trainer(model, nn.CrossEntropyLoss(), optim.SGD(0.5, momentum=0.5), **options)
    theirs, (x, y), norms = torch.optim.SGD(twin.parameters(), 0.5, 0.5), labelled(140), []
    for i, rows in enumerate(np.arange(140).reshape(20, 7)):
        if i == 10:
            model.freeze("2.bias"), twin[2].bias.requires_grad_(False)
        theirs.zero_grad()
        logits = twin(torch.from_numpy(x[rows]))
        torch.nn.functional.cross_entropy(logits, torch.from_numpy(y[rows])).backward()
        norms.append(torch.nn.utils.clip_grad_norm_(twin.parameters(), 0.4))
        theirs.step()
        for part in np.array_split(rows, accumulate):
            trainer.step(x[part], y[part])
    assert min(norms) < 0.4 < max(norms)
    assert_same_state(model, torch_state(twin), SAME_FORMULA)


@pytest.mark.parametrize("size", [1e20, 3e38])
def test_clipping_survives_gradients_whose_squares_overflow(backend, size):
    model = nn.Model([nn.Linear(1, bias=False)], 4, backend=backend)
    model.load_state_dict({"0.weight": np.zeros((1, 4))})
    nn.Trainer(model, nn.L1Loss(), optim.Sgd(1), clip_norm=1e-3).step([[size] * 4], [1])
    assert_rounded(model.state_dict()["0.weight"], [[5e-4] * 4])


@pytest.mark.parametrize("accumulate", [1, 2, 3])
@pytest.mark.parametrize("clip_norm", [None, 0.5])
def test_a_gradient_that_is_not_finite_changes_nothing(backend, accumulate, clip_norm):
    stopped, clean = (tuned(backend, accumulate=accumulate) for _ in range(2))
    stopped.clip_norm = clean.clip_norm = clip_norm
    hidden = X.copy()
    hidden[8, 0] = np.inf  # which tanh hides from the loss
    for trainer in (stopped, clean):
        trainer.step(X, Y)
    with pytest.raises(nn.NonFiniteLoss, match="a gradient is not finite"):
        stopped.step(hidden, Y)
    assert stopped.fit(X, Y, batch_size=8) == clean.fit(X, Y, batch_size=8)
    assert_same_state(stopped.model, clean.model)


def test_an_infinite_slope_at_a_finite_loss_names_its_parameter(backend):
    model = nn.Model([nn.Linear(1, bias=False)], 1, backend=backend)
    root = nn.loss(lambda output, target: ops.mean(ops.sqrt(output * output)))
    before = model.state_dict()
    with pytest.raises(nn.NonFiniteLoss, match=r"that of '0\.weight'"):
        nn.Trainer(model, root, optim.Adam()).step([[0]], [0])
    assert_same_state(model, before)


def test_a_backend_that_cannot_sum_still_has_its_gradients_checked():
    able = (traits.Linear, traits.Tanh, traits.Mse, traits.Sgd)
    names = [
        "_scaled_diff",
        "_tanh_grad",
        "_bias_grad",
        *(n for t in able for n in t.__abstractmethods__),
    ]
    backend = type("Small", able, {name: getattr(NumpyBackend, name) for name in names})()
    model = nn.Model([nn.Linear(1), nn.Tanh()], 1, backend=backend)
    before = model.state_dict()
    with pytest.raises(nn.NonFiniteLoss, match="a gradient is not finite"):
        nn.Trainer(model, nn.MseLoss(), optim.Sgd()).step([[np.inf]], [0])
    assert_same_state(model, before)


def test_gradients_whose_sum_overflows_are_still_finite(backend):
    model = nn.Model([nn.Linear(1, bias=False)], 4, backend=backend)
    model.load_state_dict({"0.weight": np.zeros((1, 4))})
    nn.Trainer(model, nn.L1Loss(), optim.Sgd(1e-30)).step([[3e38] * 4], [1])
    assert_rounded(model.state_dict()["0.weight"], [[3e8] * 4])


def test_accumulation_is_a_step_on_the_joined_batch(backend):
    parts, joined = tuned(backend, accumulate=4), tuned(backend)
    options = {"epochs": 2, "shuffle": False, "sample_weight": W, "validation": (X, Y, W)}
    history = parts.fit(X, Y, batch_size=2, **options)
    assert_same_state(history, joined.fit(X, Y, batch_size=8, **options), SAME_FORMULA)
    assert_same_state(parts.model, joined.model, SAME_FORMULA)
    assert parts.optimizer.steps == 6
    assert_same_state(parts.evaluate(X, Y, batch_size=2), joined.evaluate(X, Y), SAME_FORMULA)


def test_a_fit_that_fails_drops_the_batches_that_it_has_gathered():
    stopped, clean = tuned(accumulate=2), tuned(accumulate=2)
    with pytest.raises(ValueError, match="out of range"):
        stopped.fit([(X, Y), (X, Y + 5)])
    assert stopped.fit(X, Y) == clean.fit(X, Y)
    assert_same_state(stopped.model, clean.model)


@pytest.mark.parametrize("hook", ["_copy", "_axpy", "_adam_step"])
def test_ctrl_c_gathers_a_whole_batch_or_none(hook):
    backend = Troubled(hook, lambda: signal.raise_signal(signal.SIGINT))
    trainer, expected = tuned(backend, accumulate=2), tuned(accumulate=2)
    batches, backend.countdown = [(X, Y), (-X, Y), (2 * X, Y), (X, Y)], 2
    before, interrupts = signal.signal(signal.SIGINT, signal.default_int_handler), 0
    try:
        for batch in batches:
            expected.step(*batch)
            try:
                trainer.step(*batch)
            except KeyboardInterrupt:
                interrupts += 1
                if hook == "_axpy":
                    trainer.step(*batch)
    finally:
        signal.signal(signal.SIGINT, before)
    assert interrupts == 1
    assert_same_state(trainer.model, expected.model)


def test_metrics_see_the_whole_set_as_predict_gives_it():
    def spoiling(y_true, output):
        seen.append((y_true.copy(), output.copy()))
        y_true[...] = output[...] = 0
        return np.float32(len(seen))

    seen, trainer = [], tuned(metrics={"a": spoiling, "b": spoiling})
    history = trainer.fit(X, Y, validation=[(X[:5], Y[:5]), (X[5:9], Y[5:9]), (X[9:], Y[9:])])
    assert (history["val_a"], history["val_b"]) == ([1], [2])
    assert list(trainer.evaluate(X, Y, batch_size=4)) == ["loss", "accuracy", "a", "b"]
    for y_true, output in seen:
        assert_exact(y_true, padded(22)[1])
        assert_within(output, trainer.model.predict(X), SAME_FORMULA)


def test_metrics_take_several_outputs_and_targets():
    class Both(nn.Module):
        def forward(self, x):
            return {"up": x, "down": -x}

    loss = nn.loss(lambda output, target: ops.mean(output["up"] - target["t"]))
    metrics = {"dot": lambda y_true, output: y_true["t"] @ output["down"][:, 0]}
    trainer = nn.Trainer(nn.Model(Both(), 1), loss, optim.Sgd(), metrics=metrics)
    assert trainer.evaluate([[1], [2], [3]], {"t": [1, 10, 100]}, batch_size=2)["dot"] == -321


def test_patience_stops_and_restores_the_best_epoch():
    trainer, states = _stateful(), []
    history = trainer.fit(
        X, Y, epochs=20, on_epoch=lambda t: states.append(t.model.state_dict()), **PATIENT
    )
    best = np.argmin(history["val_loss"])
    assert len(states) == trainer.epoch == best + 4 < 20
    assert_same_state(trainer.model, states[best])
    # The next run starts afresh, and restores its own best though it is not stopped.
    losses = trainer.fit(X, Y, epochs=2, **PATIENT)["val_loss"][best + 4 :]
    assert trainer.evaluate(*PATIENT["validation"])["loss"] == losses[0] < losses[1]


def test_a_run_with_patience_resumes_from_any_epoch(path):
    def keep(trainer):
        trainer.save(path)
        loaded = nn.Trainer.load(path, backend="numpy", metrics=METRICS)
        twins.extend([loaded, copy.deepcopy(trainer), pickle.loads(pickle.dumps(trainer))])

    whole, twins = _stateful(), []
    history = whole.fit(X, Y, epochs=20, on_epoch=keep, **PATIENT)
    for twin in twins:
        assert twin.fit(X, Y, epochs=20 - twin.epoch, **PATIENT) == history
        assert_same_state(twin.model, whole.model)


@pytest.mark.parametrize("rows", [slice(4), slice(12, 16), slice(None)])
def test_a_resume_between_two_updates_is_exact(backend, rows, path):
    whole = _stateful(backend)
    whole.step(X[rows], Y[rows])
    whole.save(path)
    twins = [nn.Trainer.load(path, backend=backend, metrics=METRICS), copy.deepcopy(whole)]
    history = whole.fit(X, Y, batch_size=8)
    for twin in twins:
        assert twin.fit(X, Y, batch_size=8) == history
        assert_same_state(twin.model, whole.model)


def test_the_committed_trainer_opens_whole_and_resumes(backend, path):
    trainer = nn.Trainer.load(TRAINER_2, backend=backend, metrics=METRICS)
    trainer.save(path)
    assert description(path)["trainer"] == description(TRAINER_2)["trainer"]
    assert_same_state(load_file(path), load_file(TRAINER_2))
    # Later losses depend on dropout's masks, which may differ from release to release.
    history = trainer.fit(X, Y, epochs=20, **PATIENT)
    assert history["loss"][:2] == nn.read_metadata(TRAINER_2)["loss"][:2]
    assert len(history["loss"]) > 2
    restored = trainer.evaluate(*PATIENT["validation"])["loss"]
    assert_within(restored, min(history["val_loss"]), SAME_FORMULA)


@pytest.mark.parametrize(
    ("name", "value"),
    [
        ("loss", nn.CrossEntropyLoss(axis=1, label_smoothing=0)),
        ("loss", nn.CrossEntropyLoss(ignore_index=0)),
        ("loss", nn.BCEWithLogitsLoss(pos_weight=2)),
        ("loss", nn.L1Loss()),
        ("loss", nn.HuberLoss(2)),
        ("optimizer", optim.Sgd(groups={})),
        ("optimizer", optim.Sgd(optim.cosine(1, 5))),
        ("clip_norm", np.inf),
        ("accumulate", 2),
    ],
)
def test_each_option_is_saved(name, value, path):
    trainer = nn.Trainer(nn.Model([nn.Linear(3)], 4), nn.CrossEntropyLoss(), optim.Sgd())
    trainer.fit(*labelled(), validation=labelled(), patience=1, sample_weight=np.ones(30))
    setattr(trainer, name, value)
    trainer.save(path)
    saved = description(path)
    assert "groups" not in saved["trainer"]["settings"]
    assert repr(getattr(nn.Trainer.load(path), name)) == repr(value)


def test_functions_are_passed_again(path):
    trainer = _stateful()
    trainer.optimizer.groups["0"]["lr"] = schedule = lambda step: 0.1 / step
    trainer.save(path)
    needed = {"metrics": METRICS, "groups": {"0": {"lr": schedule}}}
    for name in needed:
        with pytest.raises(ValueError, match=f"{name}="):
            nn.Trainer.load(path, **{key: v for key, v in needed.items() if key != name})
    assert nn.Trainer.load(path, **needed).optimizer.groups == trainer.optimizer.groups


@pytest.mark.parametrize(
    ("where", "value", "message"),
    [
        ("accumulate", 0, "accumulate is 0"),
        ("clip_norm", np.nan, "clip_norm is nan"),
        ("metrics", 3, "not iterable"),
        ("groups", {"9": {}}, "no parameter is named '9'"),
        ("groups", {"0": {"groups": {}}}, "has the setting 'groups'"),
        ("groups", {"0": 1}, "not iterable"),
        ("settings.lr", {"cosine": {"lr": 1, "steps": 0}}, "steps is 0"),
        ("settings.lr", {"step": 1}, "lacks 'cosine'"),
        ("loss_settings.weight", {"array": "absent"}, "lacks the array"),
        ("loss_settings.gamma", 2, "gamma"),
        ("gathered.batches", -1, "batches is -1"),
        ("gathered.divisor", np.inf, "divisor is inf"),
        ("gathered.weight", 1e9, "weigh more"),
        ("gathered.tensors", ["9.weight"], "the model lacks"),
        ("gathered.tensors", [], "unexpected tensors"),
        ("best.loss", np.nan, "best loss is NaN"),
        ("best.loss", np.inf, "unexpected tensors"),
        ("best.epochs_since", "1", "must be an integer"),
    ],
)
def test_absurd_fields_are_refused_though_the_checksum_fits(where, value, message, path):
    def change(found):
        outer, _, key = where.rpartition(".")
        (found["trainer"][outer] if outer else found["trainer"])[key] = value

    path.write_bytes(TRAINER_2.read_bytes())
    rewrite(path, change, sealed=True)
    with pytest.raises(ValueError, match=f"cannot load .*{message}"):
        nn.Trainer.load(path, backend="numpy", metrics=METRICS)


def _custom(**options):
    loss = nn.loss(ops.cross_entropy)
    return nn.Trainer(classifier().model, loss, optim.Sgd()).fit(*labelled(22), **options)


@pytest.mark.parametrize(
    ("call", "error", "message"),
    [
        (lambda t: t.fit(X, Y, sample_weight=W[1:]), ValueError, r"\(21,\), but .* 22 samples"),
        (lambda t: t.step(X, Y, sample_weight=W - 1), ValueError, "sample_weight holds -"),
        (lambda t: t.fit(X, Y, validation=(X, Y, W + np.inf)), ValueError, "holds inf"),
        (lambda t: t.fit(X, Y, sample_weight=W * 1e308), ValueError, "sum overflows"),
        (lambda t: t.fit([(X, Y)], sample_weight=W), TypeError, "carries its own weights"),
        (lambda t: _custom(sample_weight=W), TypeError, "needs a built-in loss"),
        (lambda t: t.fit(X, Y, patience=2), ValueError, "pass validation="),
        (lambda t: t.fit(X, Y, patience=0, validation=(X, Y)), ValueError, "patience is 0"),
        (lambda t: t.fit(X, Y, on_epoch=1), TypeError, "on_epoch must be a function"),
        (lambda t: tuned(clip_norm=0), ValueError, "clip_norm is 0"),
        (lambda t: tuned(accumulate=1.5), TypeError, "accumulate must be an integer"),
        (lambda t: tuned(metrics=["accuracy"]), TypeError, "dict of functions"),
        (lambda t: tuned(metrics={"loss": mean_output}), ValueError, "named 'loss'"),
        (lambda t: tuned(metrics={"m": np.append}).evaluate(X, Y), TypeError, "not one number"),
    ],
)
def test_wrong_options_are_refused(call, error, message):
    trainer = tuned()
    with pytest.raises(error, match=message):
        call(trainer)
    assert trainer.optimizer.steps == 0
