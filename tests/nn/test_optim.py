"""Optimizers, beside PyTorch's."""

import inspect
import pickle

import numpy as np
import pytest

from nativenn import nn, optim
from tests.bounds import assert_exact, assert_within
from tests.nn.support import SAME_FORMULA, assert_same_state, labelled, to_torch, torch_state

THEIRS = {"Sgd": "SGD", "RmsProp": "RMSprop", "Adam": "Adam", "AdamW": "AdamW"}


def _twins(torch, backend, name, settings):
    model = nn.Model([nn.Linear(5), nn.Tanh(), nn.Linear(3)], 4, backend=backend, dtype="float64")
    layers = torch.nn.Linear(4, 5), torch.nn.Tanh(), torch.nn.Linear(5, 3)
    twin = to_torch(torch, model, torch.nn.Sequential(*layers))
    theirs = getattr(torch.optim, THEIRS[name])(twin.parameters(), **settings)
    trainer = nn.Trainer(model, nn.CrossEntropyLoss(), getattr(optim, name)(**settings))
    x, y = labelled(200)

    def step(i):
        batch = slice(4 * i, 4 * i + 4)
        logits = twin(torch.from_numpy(x[batch]))
        loss = torch.nn.functional.cross_entropy(logits, torch.from_numpy(y[batch]))
        theirs.zero_grad()
        loss.backward()
        theirs.step()
        assert_within(trainer.step(x[batch], y[batch]), loss.item(), SAME_FORMULA)
        assert_same_state(model, torch_state(twin), SAME_FORMULA)

    return trainer, twin, theirs, step


@pytest.mark.parametrize(
    ("name", "settings"),
    [
        *((name, {}) for name in THEIRS),
        ("Sgd", {"lr": 0.1, "momentum": 0.9, "weight_decay": 0.01}),
        ("Sgd", {"lr": 0.1, "momentum": 0.8, "nesterov": True}),
        ("RmsProp", {"alpha": 0.9, "eps": 1e-3, "weight_decay": 0.1}),
        ("RmsProp", {"lr": 1e-3, "momentum": 0.9, "centered": True, "weight_decay": 0.1}),
        ("Adam", {"lr": 0.02, "betas": (0.8, 0.9), "eps": 1e-3, "weight_decay": 0.1}),
        ("Adam", {"lr": 0.02, "betas": (0.8, 0.5), "amsgrad": True}),
        ("AdamW", {"lr": 0.02, "weight_decay": 0.3, "amsgrad": True}),
    ],
    ids=str,
)
def test_fifty_steps_follow_pytorch(torch, backend, name, settings):
    *_, step = _twins(torch, backend, name, settings)
    for i in range(50):
        step(i)


@pytest.mark.parametrize("name", THEIRS)
def test_defaults_are_pytorchs(torch, name):
    theirs = inspect.signature(getattr(torch.optim, THEIRS[name])).parameters
    for key, parameter in inspect.signature(getattr(optim, name)).parameters.items():
        assert parameter.default == (None if key == "groups" else theirs[key].default)


def test_a_schedule_counts_from_one_and_lr_can_be_assigned(torch):
    trainer, _, theirs, step = _twins(torch, "numpy", "Adam", {})
    trainer.optimizer.lr = lambda n: 0.1 / n
    for i in range(6):
        if i == 3:
            trainer.optimizer.lr = 0.5
        theirs.param_groups[0]["lr"] = 0.1 / (i + 1) if i < 3 else 0.5
        step(i)
    assert trainer.optimizer.steps == 6


@pytest.mark.parametrize(
    ("name", "own"),
    [
        ("Sgd", {"momentum": 0.9, "nesterov": True}),
        ("RmsProp", {"centered": True, "alpha": 0.5}),
        ("AdamW", {"amsgrad": True, "betas": (0.5, 0.6)}),
    ],
)
def test_groups_follow_pytorchs(torch, name, own):
    trainer, twin, theirs, step = _twins(torch, "numpy", name, {"lr": 0.01})
    ours = trainer.optimizer
    ours.groups = {"0.bias": {"weight_decay": 0.3}, "0": {"lr": lambda n: 0.02 / n, **own}}
    theirs.param_groups[0]["params"] = list(twin[2].parameters())
    theirs.add_param_group({"params": [twin[0].bias], "weight_decay": 0.3})
    theirs.add_param_group({"params": [twin[0].weight], **own})
    rest, bias, weight = theirs.param_groups
    for i in range(20):
        weight["lr"] = 0.02 / (i + 1)
        if i == 5:
            ours.lr = rest["lr"] = bias["lr"] = 0.003
            ours.weight_decay = rest["weight_decay"] = weight["weight_decay"] = 0.1
        if i == 10:
            ours.groups["0.bias"]["weight_decay"] = bias["weight_decay"] = 0
        step(i)


@pytest.mark.parametrize("name", THEIRS)
def test_settings_that_change_on_every_step_follow_pytorch(torch, backend, name, rng):
    trainer, _, theirs, step = _twins(torch, backend, name, {"lr": 0.01})
    for i in range(12):
        a, b, c, d = rng.uniform(0.1, 0.9, 4).tolist()
        settings = {"lr": a / 50, "weight_decay": b * (i % 3), "eps": c / 100, "betas": (c, d)}
        settings |= {"alpha": d, "momentum": c * (name == "Sgd")}
        for key in settings.keys() & theirs.param_groups[0].keys():
            theirs.param_groups[0][key] = settings[key]
            setattr(trainer.optimizer, key, settings[key])
        step(i)


def test_a_changing_rate_binds_the_update_no_more_after_its_first_change():
    model, optimizer = nn.Model([nn.Linear(1)], 1), optim.Adam(optim.cosine(0.1, 9))
    updates = []
    for _ in range(9):
        optimizer.step(model)
        updates.append(optimizer._binder.update_for(optimizer))
    assert len(set(updates)) == 1


def test_a_subclass_may_define_its_own_step():
    class Signs(optim.Optimizer):
        def step(self, model):
            grads = model.gradients()
            for name, param in model.parameters().items():
                param -= self.lr * np.sign(grads[name])

    model = nn.Model([nn.Linear(1, bias=False)], 2)
    model.load_state_dict({"0.weight": [[1, 1]]})
    nn.Trainer(model, nn.MseLoss(), Signs(0.5)).step([[3, -1]], [0])
    assert_exact(model.predict(np.eye(2)), [[0.5], [1.5]])


def test_cosine_is_pytorchs_after_an_even_warmup(torch):
    theirs = torch.optim.SGD([torch.zeros(1)], 0.4)
    annealing, expected = torch.optim.lr_scheduler.CosineAnnealingLR(theirs, 6), []
    for _ in range(6):
        expected += annealing.get_last_lr()
        theirs.step(), annealing.step()
    for warmup, rise in [(0, []), (4, [0.1, 0.2, 0.3, 0.4])]:
        schedule = pickle.loads(pickle.dumps(optim.cosine(0.4, 6 + warmup, warmup=warmup)))
        rates = [schedule(step) for step in range(1, 9 + warmup)]
        assert_within(rates, [*rise, *expected, 0, 0], SAME_FORMULA)


def test_pytorchs_spellings_are_the_same_classes():
    assert (optim.SGD, optim.RMSprop, nn.MSELoss) == (optim.Sgd, optim.RmsProp, nn.MseLoss)


def _grouped(prefix):
    model = nn.Model({"head": nn.BatchNorm()}, 1, backend="numpy")
    return nn.Trainer(model, nn.MseLoss(), optim.Sgd(groups={prefix: {"lr": 1}}))


def test_a_thawed_parameter_starts_its_own_count(torch):
    trainer, twin, _, step = _twins(torch, "numpy", "AdamW", {"lr": 0.05})
    for i in range(8):
        twin[0].requires_grad_(i >= 4)
        (trainer.model.unfreeze if i >= 4 else trainer.model.freeze)("0")
        step(i)


@pytest.mark.parametrize("kind", [optim.Sgd, optim.RmsProp, optim.Adam])
def test_a_step_reads_the_live_gradients_and_keeps_them(backend, kind):
    model = nn.Model([nn.Linear(1, bias=False)], 2, backend=backend)
    model.load_state_dict({"0.weight": [[1, 1]]})
    model.gradients()["0.weight"][...] = [[4, -4]]
    kind(weight_decay=0.5).step(model)
    assert_exact(np.sign(model.parameters()["0.weight"] - 1), [[-1, 1]])
    assert_exact(model.gradients()["0.weight"], [[4, -4]])


@pytest.mark.parametrize(
    ("make", "error", "message"),
    [
        (lambda: optim.Adam(lr=-1), ValueError, "Adam: lr is -1"),
        (lambda: optim.Adam([]), TypeError, "lr must be a real number"),
        (lambda: optim.AdamW(betas=(0.9, 1)), ValueError, "less than 1"),
        (lambda: optim.Sgd(nesterov=True), ValueError, "needs a momentum"),
        (lambda: optim.RmsProp(alpha=2), ValueError, "from 0 to 1"),
        (lambda: setattr(optim.Sgd(), "lr", float("nan")), ValueError, "lr is nan"),
        (lambda: optim.Sgd().step({}), TypeError, "nn.Model"),
        (lambda: optim.Sgd(groups=[{"lr": 1}]), TypeError, "dict of dicts"),
        (lambda: optim.Sgd(groups={0: {"lr": 1}}), TypeError, "must be a string"),
        (lambda: optim.Sgd(groups={"a": {}, "a.": {}}), ValueError, "'a' twice"),
        (lambda: optim.Sgd(groups={"a": {"eps": 1}}), ValueError, "'eps', but .* only lr, mom"),
        (lambda: optim.Sgd(groups={"a": {"lr": -1}}), ValueError, "group 'a': lr is -1"),
        (lambda: optim.Sgd(groups={"a": {"nesterov": True}}), ValueError, "needs a momentum"),
        (lambda: _grouped("hea"), ValueError, "no parameter is named 'hea'"),
        (lambda: _grouped("head.running_var"), ValueError, "only statistics"),
        (lambda: optim.cosine(0.1, 5, warmup=5), ValueError, "warmup is 5"),
    ],
)
def test_wrong_settings_are_refused(make, error, message):
    with pytest.raises(error, match=message):
        make()


def test_a_wrong_step_changes_nothing():
    first, second = (nn.Model([nn.Linear(1)], 1, backend="numpy") for _ in range(2))
    optimizer = optim.AdamW(lambda step: 1.5 - step)
    optimizer.step(first)
    before = first.state_dict()
    with pytest.raises(ValueError, match=r"lr\(2\) is -0.5"):
        optimizer.step(first)
    with pytest.raises(ValueError, match="another model"):
        optimizer.step(second)
    assert_same_state(first, before)
    assert optimizer.steps == 1
