"""Exported convolution and pooling load in ONNX Runtime and agree with it, at any length."""

from functools import partial

import numpy as np
import pytest

from nativenn import nn, ops
from tests.onnx.support import assert_exports, normal

CASES = 6


@pytest.mark.parametrize("free", [[], [2, 3]])
@pytest.mark.parametrize(
    ("make", "length"),
    [
        (partial(nn.Conv2d, 2, 1, stride=4, padding="same"), 12),
        (partial(nn.MaxPool2d, 2, stride=2, padding=1, ceil_mode=True), 5),
        (partial(nn.AvgPool2d, 2, stride=2, padding=1, ceil_mode=True), 5),
    ],
)
def test_known_layers(make, length, free, tmp_path):
    model = nn.Model([make()], (3, length, length))
    lengths = range(length, length + 5) if free else [length]
    batches = [normal(2, 3, n, n) for n in lengths]
    assert_exports(model, tmp_path / "m.onnx", batches, {"input": free})


class Sliding(nn.Module):
    def __init__(self, function):
        self.function = function

    def forward(self, x):
        return self.function(x)


def random_window(rng, kind, axes):
    def each(low, high):
        return tuple(rng.integers(low, high + 1, axes).tolist())

    kernel = each(1, 4)
    settings = {"stride": each(1, 5)}
    settings["padding"] = (
        "same" if rng.random() < 0.4 else tuple(zip(each(0, 2), each(0, 4), strict=True))
    )
    if kind != "avg_pool" and rng.random() < 0.5:
        settings["dilation"] = each(1, 3)
    if kind.startswith("conv"):
        if kind == "conv_transpose" and settings["padding"] != "same":
            settings["output_padding"] = tuple(rng.integers(settings["stride"]).tolist())
        return partial(getattr(ops, kind), weight=normal(2, 2, *kernel), bias=normal(2), **settings)
    settings["ceil_mode"] = bool(rng.random() < 0.7)
    if kind == "avg_pool":
        settings["count_include_pad"] = bool(rng.random() < 0.5)
    return partial(getattr(ops, kind), kernel_size=kernel, **settings)


def takes(model, x):
    try:
        model.predict(x)
    except ValueError:
        return False
    return True


@pytest.mark.parametrize("kind", ["conv", "conv_transpose", "max_pool", "avg_pool"])
@pytest.mark.parametrize("axes", [1, 2, 3])
def test_random_windows(kind, axes, tmp_path):
    cases = CASES
    rng = np.random.default_rng([axes, len(kind)])
    while cases:
        function, spatial = random_window(rng, kind, axes), rng.integers(6, 12, axes)
        free = np.flatnonzero(rng.random(axes) < 0.6)
        try:
            model = nn.Model(Sliding(function), (2, *spatial.tolist()))
        except ValueError:  # A window holds only padding, or does not fit.
            continue
        changes = np.isin(range(axes), free) * np.arange(-5, 5)[:, None]
        batches = [normal(2, 2, *lengths) for lengths in np.unique(spatial + changes, axis=0)]
        batches = [x for x in batches if takes(model, x)]
        try:
            assert_exports(model, tmp_path / "m.onnx", batches, {"input": (free + 2).tolist()})
        except ValueError as error:
            # Wide padding may leave too few lengths at which every window holds some input.
            if "takes no other length" not in str(error):
                raise
            continue
        cases -= 1
