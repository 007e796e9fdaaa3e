"""The setting ``winograd`` of a model."""

import copy
import pickle

import numpy as np
import pytest
from safetensors import safe_open

from nativenn import Chain, models, nn, optim


@pytest.mark.parametrize(
    ("options", "used"), [({}, True), ({"winograd": False}, False), ({"dtype": "float64"}, False)]
)
def test_every_pass_follows_the_setting(options, used):
    x, backend = np.ones((2, 64, 12, 12)), Chain("numpy")
    model = nn.Model([nn.Conv2d(64, 3, padding=1)] * 2, x.shape[1:], backend=backend, **options)
    trainer = nn.Trainer(model, nn.MseLoss(), optim.Sgd(0.1))
    for run in (model.predict, model.forward, lambda x: trainer.step(x, x)):
        backend.calls.clear()
        run(x)
        assert any(op.startswith("winograd") for op, _ in backend.calls) == used


@pytest.mark.parametrize("winograd", [True, False])
def test_copies_and_files_keep_the_setting(winograd, tmp_path):
    model, path = models.small_cnn(winograd=winograd), tmp_path / "file"
    nn.Trainer(model, nn.MseLoss(), optim.Sgd(0.1)).save(path)
    twins = [nn.Trainer.load(path).model, copy.deepcopy(model), pickle.loads(pickle.dumps(model))]
    model.save(path)
    assert [twin.winograd for twin in (*twins, nn.load(path))] == [winograd] * 4
    assert nn.load(path, winograd=not winograd).winograd != winograd
    with safe_open(path, "np") as file:
        description = file.metadata()["nativenn"]
    assert ("winograd" in description) != winograd


def test_the_setting_is_a_flag_and_fixed():
    with pytest.raises(TypeError, match="Model: winograd"):
        models.small_cnn(winograd="no")
    with pytest.raises(TypeError, match="load: winograd"):
        nn.load("absent", winograd="no")
    with pytest.raises(AttributeError):
        models.small_cnn().winograd = False
