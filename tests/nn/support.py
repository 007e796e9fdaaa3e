"""Models, custom layers and bounds that the tests of this folder share."""

from dataclasses import dataclass

import numpy as np

from nativenn import nn, optim, traits
from tests.bounds import assert_exact, assert_within

SAME_FORMULA = 1e-9
"""For float64 results of order 1 from the same formulas, summed in other orders.

Each operation differs by about 1e-16, which a few layers and fifty updates amplify some ten
thousandfold. Another formula, such as a misplaced ``eps``, differs by 1e-8 or more.
"""

PRETRAINED_LOGITS = 1e-4
"""For ResNet-18's float32 logits: up to about 10, after twenty sums of thousands of terms."""


@dataclass(frozen=True)
class Gain(nn.Layer):
    """Multiplies by a learned tensor, and counts its training passes."""

    start: float = 1.0

    requires = (traits.Mul,)

    def init(self, ctx, input_shape):
        ctx.add_param("gain", input_shape, self.start)
        ctx.add_state("passes", (), dtype="int64")

    def forward(self, ctx, x):
        ctx.saved = x
        if ctx.training:
            ctx.state["passes"] += 1
        return x * ctx.params["gain"]

    def backward_input(self, ctx, dy):
        dy *= ctx.params["gain"]
        return dy

    def backward_params(self, ctx, dy):
        dy *= ctx.saved
        ctx.grads["gain"] = dy.sum(0)


@dataclass(frozen=True)
class Noise(nn.Layer):
    def forward(self, ctx, x):
        if ctx.training:
            x += ctx.rng.normal(0, 0.1, x.shape)
        return x

    def backward_input(self, ctx, dy):
        return dy


def every_layer():
    """Return layers for samples (2, 6, 6) that use each built-in class, with unusual settings."""
    return {
        "pad": nn.ZeroPadding2d(((1, 0), (0, 2))),
        "conv": nn.Conv2d(4, (2, 3), stride=(1, 2), padding="same", dilation=(2, 1), groups=2),
        "norm": nn.BatchNorm(eps=1e-3, momentum=0.3),
        "relu": nn.ReLU(),
        "max": nn.MaxPool2d(2, 2, ((0, 1), 0), ceil_mode=True),
        "up": nn.ConvTranspose2d(2, 2, stride=2, padding=1, output_padding=(0, 1), bias=False),
        "avg": nn.AvgPool2d(2, padding=1, count_include_pad=False),
        "block": nn.Residual({"conv": nn.Conv2d(3, 1), "act": nn.Tanh()}, [nn.Conv2d(3, 1)]),
        "fork": nn.Concat({"same": [], "soft": nn.Softmax()}),
        "resize": nn.Interpolate((4, 3), mode="cubic", align_corners=True),
        "volumes": [
            nn.Reshape((2, 3, 4, -1)),
            nn.Conv3d(2, 2, padding=1),
            nn.MaxPool3d(2, stride=1, dilation=(1, 2, 1)),
            nn.ConvTranspose3d(2, (1, 2, 2), groups=2),
            nn.AvgPool3d((1, 2, 2), ceil_mode=True),
        ],
        "lines": [
            nn.Reshape((2, -1)),
            nn.Conv1d(4, 3, stride=2),
            nn.Sigmoid(),
            nn.MaxPool1d(2, 1),
            nn.Interpolate(scale_factor=1.5, mode="linear"),
            nn.AvgPool1d(2),
        ],
        "drop": nn.Dropout(0.25),
        "head": [nn.GlobalAvgPool(), nn.Flatten(), nn.Linear(3), nn.LogSoftmax()],
    }


def classifier(backend="numpy", optimizer=None, comm=None, **options):
    """Return a trainer with statistics, randomness and a custom layer, for `labelled`."""
    layers = [nn.Linear(8), nn.BatchNorm(), nn.ReLU(), nn.Dropout(0.2), Gain(), Noise()]
    model = nn.Model([*layers, nn.Linear(3)], (4,), backend=backend, **options)
    return nn.Trainer(model, nn.CrossEntropyLoss(), optimizer or optim.Adam(lr=0.02), comm=comm)


def labelled(count=30):
    """Return samples of four features, labelled with the largest of the first three."""
    x = np.random.default_rng(1).normal(size=(count, 4))
    return x, x[:, :3].argmax(1)


def assert_same_state(actual, expected, bound=None):
    """Require two models or state dicts to be equal, or within ``bound``."""
    actual, expected = (s if isinstance(s, dict) else s.state_dict() for s in (actual, expected))
    assert list(actual) == list(expected)
    for name, value in expected.items():
        if bound is None:
            assert_exact(actual[name], value)
        else:
            assert_within(actual[name], value, bound)


def to_torch(torch, model, module):
    """Load a model's state into its PyTorch twin, strictly, and return the twin."""
    module = module.to(getattr(torch, model.dtype.name))
    module.load_state_dict({k: torch.from_numpy(v) for k, v in model.state_dict().items()})
    return module


def torch_state(module):
    return {name: tensor.numpy() for name, tensor in module.state_dict().items()}
