"""An encoder's training step on lengths that it has not seen, beside PyTorch's."""

import statistics
import time

import numpy as np
import torch

from benchmarks.modules import same_gradients, their_step, trainer_and_twin
from benchmarks.report import Figure
from benchmarks.sequences import CLASSES, WORDS, Encoder, TorchEncoder
from nativenn import nn

BATCH, SIZES = 32, (128, 4, 4)
LENGTHS = range(8, 92)
SEEN, TIMED = 12, 36
PAUSE = 0.1  # seconds, in which the other side's threads stop spinning


def batches(rng):
    """Return batches of which no two have the same length."""
    lengths = rng.permutation(LENGTHS)[: SEEN + TIMED]
    return [
        (rng.integers(WORDS, size=(BATCH, length)), rng.integers(CLASSES, size=BATCH))
        for length in lengths
    ]


def seconds(step, count):
    time.sleep(PAUSE)
    start = time.perf_counter()
    for _ in range(count):
        step()
    return time.perf_counter() - start


def one_round(data):
    """Return the time of PyTorch, of a new model, and of that model on the same lengths again."""
    trainer, twin = trainer_and_twin(
        Encoder(*SIZES), TorchEncoder(*SIZES), nn.CrossEntropyLoss(), data[0]
    )
    stream = iter(data + data[SEEN:])
    sides = their_step(twin, data, torch.contiguous_format), lambda: trainer.step(*next(stream))
    for step in sides:
        seconds(step, SEEN)
    return [seconds(step, TIMED) for step in (*sides, sides[1])]


def figures(rounds):
    rng = np.random.default_rng(0)
    name = f"An encoder's step on {BATCH} samples of {LENGTHS[0]} to {LENGTHS[-1]} tokens"
    without_noise = Encoder(*SIZES, dropout=0.0), TorchEncoder(*SIZES, dropout=0.0)
    same_gradients(name, *without_noise, nn.CrossEntropyLoss(), batches(rng)[0])
    times = [one_round(batches(rng)) for _ in range(rounds)]
    against_torch = statistics.median(theirs / new for theirs, new, _ in times)
    over_known = statistics.median(new / known for _, new, known in times)
    yield Figure(f"{name}, at new lengths, against PyTorch", against_torch, least=2.5)
    yield Figure(f"{name}: its time at a new length over a known one", over_known, most=1.1)
