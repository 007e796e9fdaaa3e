"""The README's chart: a dozen of a run's ratios."""

import re

from benchmarks.report import MARKS

# For each peer, the chart's rows: a label, and a pattern that finds its figure by name.
ROWS = {
    "PyTorch": {
        "Training ResNet-18": "`resnet18 step` against",
        "Training an encoder on new lengths": "An encoder's step .* at new lengths",
        "Training an LSTM": "LSTM step, 32x64x32",
        "Fine-tuning MiniLM with LoRA": "A LoRA step on MiniLM in float32, against",
    },
    "ONNX Runtime": {
        "Nine ONNX workloads, on average": "ONNX files against ONNX Runtime: geometric",
        "The worst of those": "ONNX files against ONNX Runtime: lowest",
        "MiniLM on new lengths": "MiniLM on 1 to 3 sentences .* time over ours",
        "MiniLM's int8 file": r"MiniLM in int8, \(8, 128\), against",
        "Speaking with Piper": "Piper.* time over ours",
    },
    "sentence-transformers": {"Embedding 1,000 sentences": "MiniLM in float32 on 1,000"},
    "llama.cpp": {
        "SmolLM2 in int8, reading a prompt": "A prompt of 512, int8",
        "SmolLM2 in int8, writing": "Writing after 16 tokens, int8 over",
    },
}
COLOURS = {peer: colour for peer, (_, colour) in MARKS.items()}
COLOURS |= {"sentence-transformers": "#009e73", "llama.cpp": "#cc79a7"}


def draw(figures, hardware, path):
    """Draw a bar for each row that the run has measured."""
    from matplotlib.figure import Figure as Canvas

    canvas = Canvas(figsize=(8, 4), layout="constrained")
    axes = canvas.subplots()
    for peer, rows in ROWS.items():
        ratios = {
            label: figure.value
            for label, pattern in rows.items()
            for figure in figures
            if re.match(pattern, figure.name)
        }
        bars = axes.barh(list(ratios), list(ratios.values()), color=COLOURS[peer], label=peer)
        axes.bar_label(bars, fmt="%.2f", padding=3)
    axes.axvline(1, color="0.2", linewidth=0.8)
    axes.invert_yaxis()
    axes.margins(x=0.1, y=0.02)
    axes.set_xlabel(f"The peer's time over nativenn's\n{hardware}")
    axes.spines[["top", "right"]].set_visible(False)
    canvas.legend(loc="outside upper center", ncols=len(ROWS), frameon=False)
    canvas.savefig(path, dpi=90)
