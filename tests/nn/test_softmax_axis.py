"""The axis of `Softmax`, which format 1 lacks, and which a subclass may already have."""

import dataclasses

import numpy as np
import pytest

from nativenn import nn
from tests.bounds import assert_exact
from tests.nn.test_format_2 import description


@pytest.mark.parametrize(
    ("layer", "version", "settings"),
    [
        (nn.Softmax(), 1, {}),
        (nn.LogSoftmax(axis=1), 1, {}),
        (nn.LogSoftmax(axis=-1), 2, {"axis": -1}),
        (nn.SiLU(), 2, {}),
    ],
)
def test_only_what_format_1_lacks_makes_format_2(tmp_path, layer, version, settings):
    nn.Model([layer], 3).save(path := tmp_path / "model")
    found = description(path)
    assert found["version"] == version
    assert found["model"]["layers"]["settings"]["layers"][0]["settings"] == settings


class SoftmaxAlongLast(nn.Softmax):
    axis = -1

    def forward(self, ctx, x):
        return super().forward(ctx, x.swapaxes(1, self.axis).copy()).swapaxes(1, self.axis)


@dataclasses.dataclass(frozen=True)
class SoftmaxAlong(SoftmaxAlongLast):
    axis: int = 1


@pytest.mark.parametrize("layer", [SoftmaxAlong(2), SoftmaxAlongLast()])
def test_a_subclass_of_softmax_keeps_its_own_axis(tmp_path, layer):
    nn.Model([layer], (2, 4)).save(path := tmp_path / "model")
    assert description(path)["version"] == 1
    found = nn.load(path, custom=[type(layer)]).predict(np.zeros((1, 2, 4)))
    assert_exact(found, np.full((1, 2, 4), 0.25))


def test_the_axis_of_softmax_is_a_frozen_setting():
    layer = nn.Softmax(axis=-1)
    assert nn.Softmax(axis=1) == nn.Softmax() != layer != nn.LogSoftmax(axis=-1)
    assert (layer.axis, repr(layer), repr(nn.Softmax())) == (-1, "Softmax(axis=-1)", "Softmax()")
    with pytest.raises(dataclasses.FrozenInstanceError):
        layer.axis = 1
