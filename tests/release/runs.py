"""Programs written against the first release. `test_results.py` holds them to what they gave then.

They are as frozen as their results: add programs for a later release, and change none.
"""

from dataclasses import dataclass

import numpy as np

from nativenn import models, nn, optim

READY_MADE = ("mlp", "small_cnn", "convnet", "resnet18")
SAMPLES, BATCH = 10, 4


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
    def forward(self, ctx, x):
        return super().forward(ctx, x) / 2

    def backward_input(self, ctx, dy):
        return super().backward_input(ctx, dy / 2)

    def backward_params(self, ctx, dy):
        super().backward_params(ctx, dy / 2)


class Wrapped(nn.Sequential):
    """A subclass of a container, whose layers still count toward the keys of dropout."""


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


def train(trainer):
    """Take two steps and a shuffled epoch, and return all that can be seen of them."""
    model, (x, y) = trainer.model, data_for(trainer)
    steps = [trainer.step(x[:BATCH], y[:BATCH]), trainer.step(x[BATCH:], y[BATCH:])]
    history = trainer.fit(x, y, batch_size=BATCH, validation=(x, y))
    output = model.forward(x, training=True)
    seen = {"steps": steps, "output": output, "dx": model.backward(output, input_grad=True)}
    seen |= {f"grad {name}": np.array(grad) for name, grad in model.gradients().items()}
    return seen | history | model.state_dict() | {"prediction": model.predict(x)}


def first_weights(name):
    """Return a few evenly spaced elements of each tensor of a ready-made network, in one vector."""
    tensors = getattr(models, name)(seed=7).state_dict().values()
    return np.concatenate([t.flat[:: -(-t.size // 7)] for t in tensors], dtype=np.float32)
