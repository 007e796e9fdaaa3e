"""What it costs a model to run on a backend of the user's over `native`."""

from functools import partial

import numpy as np

from benchmarks.race import assert_agree, paired_ratio
from benchmarks.report import Figure
from benchmarks.sequences import CLASSES, WORDS, Encoder
from nativenn import Chain, models, nn, optim, traits
from nativenn.backends.native import NativeBackend
from nativenn.bench import measure

NATIVE = NativeBackend()


# These hooks hand their work to `native`, so that only the layering is timed.


class OnlySigmoid(traits.Sigmoid):
    def _sigmoid(self, *args):
        NATIVE._sigmoid(*args)


class OwnSigmoid(NativeBackend):
    def _sigmoid(self, *args):
        super()._sigmoid(*args)


class OnlyGemm(traits.Gemm):
    def _gemm(self, *args):
        NATIVE._gemm(*args)


class OwnPooling(NativeBackend):
    def _avg_pool2d(self, *args):
        super()._avg_pool2d(*args)


# Neither model has a sigmoid. ResNet-18 ends in one pooling and one product.
UNUSED = {"a chain": lambda: Chain(OnlySigmoid, "native"), "a subclass": OwnSigmoid}
USED = {"a chain's gemm": lambda: Chain(OnlyGemm, "native"), "a subclass's pooling": OwnPooling}


def resnet18(backend):
    return models.resnet18(CLASSES, input_shape=(3, 128, 128), backend=backend)


def encoder(backend):
    return nn.Model(Encoder(128, 4, 4), nn.Input((64,), "int64"), backend=backend)


def shares(make, backends, batch, training, rounds):
    """Return the speed on each backend, as a share of that on `native` alone."""
    built = {
        name: make(backend()) for name, backend in {"native": NativeBackend, **backends}.items()
    }
    rng = np.random.default_rng(0)
    if make is encoder:
        x = rng.integers(WORDS, size=(batch, 64))
    else:
        x = rng.random((batch, 3, 128, 128), np.float32)
    y = rng.integers(CLASSES, size=batch)
    sides = {}
    for name, model in built.items():
        assert_agree(name, model.predict(x), built["native"].predict(x))
        if training:
            # A rate of 0 keeps the gradients from vanishing on the one batch.
            trainer = nn.Trainer(model, nn.CrossEntropyLoss(), optim.Adam(lr=0.0))
            sides[name] = partial(trainer.step, x, y)
        else:
            sides[name] = partial(model.predict, x)
    timings = measure(sides, rounds=rounds)
    return {name: paired_ratio(timings["native"], timings[name]) for name in backends}


def figures(rounds):
    for title, make, backends, batches in [
        ("ResNet-18", resnet18, UNUSED | USED, (1, 16)),
        ("The encoder", encoder, UNUSED, (32, 32)),
    ]:
        for work, batch in zip(("prediction", "step"), batches, strict=True):
            for name, share in shares(make, backends, batch, work == "step", rounds).items():
                least = 0.95 if name in UNUSED else None
                yield Figure(f"{title}, {work} under {name}: share of native's speed", share, least)
