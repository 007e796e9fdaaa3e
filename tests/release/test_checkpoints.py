"""The trainers in ``recorded`` were saved by a release, in format 1. Never write them again."""

from pathlib import Path

import numpy as np
import pytest
from safetensors.numpy import load_file

from nativenn import nn
from tests.bounds import PRINTED, assert_within
from tests.nn.support import assert_same_state
from tests.release import runs

FOLDER = Path(__file__).with_name("recorded")

# Evenly spaced outputs that the release predicts for a sine wave.
PREDICTIONS = {
    "images": [-1.091738, -1.401674, -0.865333],
    "volumes": [0.046439, 0.013031, 0.063676, 0.000739],
    "lines": [1.002382, 1.342212, 0.993239, 1.494649],
    "custom": [0.332302, -0.29305, 0.265403, -0.070329],
}

networks = pytest.mark.parametrize("name", runs.NETWORKS)


@networks
def test_it_predicts_as_the_release_does(name, backend):
    model = nn.load(FOLDER / f"{name}.safetensors", backend=backend, custom=runs.CUSTOM)
    x = np.sin(np.arange(2 * np.prod(model.input_shape))).reshape(2, *model.input_shape)
    y = model.predict(x).ravel()
    assert_within(y[:: -(-y.size // 4)], PREDICTIONS[name], PRINTED)


@networks
def test_it_opens_whole_and_resumes(name, tmp_path):
    path, again = FOLDER / f"{name}.safetensors", tmp_path / "again"
    trainer = nn.Trainer.load(path, custom=runs.CUSTOM)
    assert trainer.model.layers == runs.start(name, "native", "float64").model.layers
    trainer.save(again)
    assert_same_state(*(dict(sorted(load_file(each).items())) for each in (again, path)))

    twin, data = nn.Trainer.load(again, custom=runs.CUSTOM), runs.data_for(trainer)
    epochs = trainer.epoch
    history = trainer.fit(*data, batch_size=4)
    assert len(history["loss"]) == epochs + 1 > 1
    assert twin.fit(*data, batch_size=4)["loss"] == history["loss"]
