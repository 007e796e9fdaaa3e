"""The workloads for a race at several counts of threads, and its curves. Nothing is downloaded."""

from functools import partial

import numpy as np
import torch

from benchmarks import networks, report, sequences
from benchmarks.peers import onnx as onnx_runtime
from benchmarks.race import OURS, Workload, assert_agree
from benchmarks.sequences import WORDS, Encoder, TorchEncoder
from nativenn import nn

COLUMNS = 4
# Of the largest logit. Each product rounds its weights and its inputs to 8 bits.
INT8_AGREEMENT = 0.05


def encoder_predictions():
    """An encoder of MiniLM's size, in float32 and in int8. The peers compute in float32."""
    sizes, ids = (384, 12, 6), np.random.default_rng(0).integers(WORDS, size=(8, 128))
    model, twin = nn.Model(Encoder(*sizes), nn.Input((128,), "int64")), TorchEncoder(*sizes).eval()
    model.load_state_dict({name: t.numpy() for name, t in twin.state_dict().items()})
    layers = torch.nn.Sequential(twin.embed, twin.blocks, _MeanOfTokens(), twin.head).eval()
    peers = {**onnx_runtime(layers, ids), "PyTorch": partial(layers, torch.from_numpy(ids))}
    yield Workload("encoder predict", partial(model.predict, ids), peers)
    int8 = partial(nn.quantize(model).predict, ids)
    verify = partial(assert_agree, "int8", int8(), model.predict(ids), INT8_AGREEMENT)
    yield Workload("encoder predict, in int8 beside float32", int8, peers, verify=verify)


class _MeanOfTokens(torch.nn.Module):
    def forward(self, x):
        return x.mean(1)


def workloads():
    yield from networks.prediction()
    yield from encoder_predictions()
    yield from networks.training()
    yield sequences.encoder(32, 64, 128, 4, 4)
    yield sequences.recurrent("LSTM", 128, (32, 64, 32))


def draw_curves(rows, title, path):
    """Draw each side's speed against the count of threads. ``rows`` is by name, and by count."""
    from matplotlib.figure import Figure as Canvas

    lines = -(-len(rows) // COLUMNS)
    canvas, legend = Canvas(figsize=(3.2 * COLUMNS, 2.6 * lines + 1), layout="constrained"), {}
    canvas.suptitle(f"Speed, over nativenn's at the first count of threads\n{title}")
    for place, (name, by_count) in enumerate(rows.items(), 1):
        axes, counts = canvas.add_subplot(lines, COLUMNS, place), list(by_count)
        first = by_count[counts[0]]
        ours = np.array([first.ours.median / row.ours.median for row in by_count.values()])
        axes.plot(counts, np.divide(counts, counts[0]), ":", color="0.6")
        (legend[OURS],) = axes.plot(counts, ours, marker="o", color="black")
        for peer in first.ratios().keys() & report.MARKS.keys():
            marker, colour = report.MARKS[peer]
            speeds = ours / [row.ratio(peer) for row in by_count.values()]
            (legend[peer],) = axes.plot(counts, speeds, marker=marker, color=colour)
        axes.set(xticks=counts, xlabel="threads", ylim=0)
        axes.set_title(name, fontsize=8, wrap=True)
    canvas.legend(legend.values(), legend, loc="outside lower center", ncols=5, frameon=False)
    canvas.savefig(path, dpi=100)
