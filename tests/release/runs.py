"""The networks of the checkpoints in ``recorded``, which use every layer of format 1."""

from dataclasses import dataclass

import numpy as np

from nativenn import nn, optim

SAMPLES = 10


@dataclass(frozen=True)
class NoisyGain(nn.Layer):
    """Draws from both generators that a custom layer gets, and keeps state."""

    def init(self, ctx, input_shape):
        ctx.add_param("gain", input_shape, lambda shape: ctx.rng.normal(1, 0.1, shape))
        ctx.add_state("passes", (), dtype="int64")

    def forward(self, ctx, x):
        if ctx.training:
            ctx.state["passes"] += 1
            x += ctx.rng.normal(0, 0.1, x.shape)
        ctx.saved = x
        return x * ctx.params["gain"]

    def backward_input(self, ctx, dy):
        return dy * ctx.params["gain"]

    def backward_params(self, ctx, dy):
        ctx.grads["gain"] = (dy * ctx.saved).sum(0)


class Halved(nn.Linear):
    """It was saved as a subclass with a `Layer`'s methods. This is its upgraded class."""

    def forward(self, x):
        return super().forward(x) / 2


class Wrapped(nn.Sequential):
    pass


CUSTOM = (NoisyGain, Halved, Wrapped)


def _images():
    layers = {
        "pad": nn.ZeroPadding2d(((1, 0), (0, 2))),
        "conv": nn.Conv2d(4, (2, 3), stride=(1, 2), padding="same", groups=2, bias=False),
        "norm": nn.BatchNorm(eps=1e-3, momentum=0.3),
        "relu": nn.ReLU(),
        "max": nn.MaxPool2d(2, ceil_mode=True),
        "up": nn.ConvTranspose2d(2, 2, stride=2, padding=1, output_padding=(0, 1)),
        "avg": nn.AvgPool2d(2, padding=1, count_include_pad=False),
        "block": nn.Residual(
            {"conv": nn.Conv2d(3, 3, padding=1), "act": nn.Tanh(), "drop": nn.Dropout(0.3)},
            [nn.Conv2d(3, 1)],
        ),
        "fork": nn.Concat({"same": [], "soft": [nn.Softmax(), nn.Dropout(0.1)]}),
        "resize": nn.Interpolate((4, 3), mode="cubic", align_corners=True),
        "head": [nn.GlobalAvgPool(), nn.Dropout(0.25), nn.Linear(3), nn.LogSoftmax()],
    }
    return layers, (2, 6, 6), nn.CrossEntropyLoss(), optim.Sgd(0.1, momentum=0.9, nesterov=True)


def _volumes():
    layers = [
        nn.Conv3d(4, 2, padding=1),
        nn.MaxPool3d(2, stride=1, dilation=(1, 2, 1)),
        nn.Dropout(0.2),
        nn.ConvTranspose3d(2, (1, 2, 2), groups=2),
        nn.AvgPool3d((1, 2, 2), ceil_mode=True),
        nn.Flatten(),
        nn.Linear(2),
    ]
    return layers, (1, 3, 4, 3), nn.MseLoss(), optim.Adam(0.01, amsgrad=True, weight_decay=0.1)


def _lines():
    layers = [
        nn.Reshape((2, -1)),
        nn.Conv1d(4, 3, stride=2),
        nn.Sigmoid(),
        nn.MaxPool1d(2, 1),
        nn.Interpolate(scale_factor=1.5, mode="linear"),
        nn.Residual([nn.BatchNorm(affine=False), nn.Dropout(0.4)]),
        nn.AvgPool1d(2),
    ]
    optimizer = optim.RmsProp(eps=1e-2, momentum=0.5, centered=True)
    return layers, (24,), nn.CrossEntropyLoss(), optimizer


def _custom():
    inner = Wrapped([nn.Linear(6), nn.Dropout(0.3), nn.Tanh()])
    layers = [Halved(5), NoisyGain(), inner, nn.Dropout(0.2), nn.Linear(2)]
    return layers, (4,), nn.MseLoss(), optim.AdamW(0.02)


NETWORKS = {"images": _images, "volumes": _volumes, "lines": _lines, "custom": _custom}


def start(name, backend, dtype):
    layers, shape, loss, optimizer = NETWORKS[name]()
    return nn.Trainer(
        nn.Model(layers, shape, backend=backend, dtype=dtype, seed=7), loss, optimizer
    )


def data_for(trainer):
    rng, model = np.random.default_rng(3), trainer.model
    x = rng.uniform(-1, 1, (SAMPLES, *model.input_shape))
    if isinstance(trainer.loss, nn.MseLoss):
        return x, rng.uniform(-1, 1, (SAMPLES, *model.output_shape))
    return x, rng.integers(model.output_shape[0], size=(SAMPLES, *model.output_shape[1:]))
