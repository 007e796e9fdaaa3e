"""A step of LoRA fine-tuning on a published encoder, beside PyTorch: its time and peak memory.

Each side imports its library itself, so that a process for the memory holds only that one.
"""

import subprocess
import sys
from pathlib import Path

import numpy as np

NAME = "sentence-transformers/all-MiniLM-L6-v2"
BATCH, TOKENS, RANK = 16, 64, 8
IDS = np.random.default_rng(0).integers(1000, 30000, (BATCH, TOKENS))
LABELS = np.arange(BATCH) % 2
_RUN = """
from benchmarks import adapters
step = adapters.{call}[1]
for _ in range(3):
    step()
"""


def ours(weights):
    """Return the model, and a function that takes a step."""
    from nativenn import models, nn, optim

    model = models.from_pretrained(NAME, weights=weights, head="classes", num_labels=2)
    model = nn.lora(model, "*.query", "*.value", rank=RANK)
    model.unfreeze("classifier")
    trainer = nn.Trainer(model, nn.CrossEntropyLoss(), optim.AdamW(1e-4))
    return model, lambda: trainer.step({"input_ids": IDS}, LABELS)


def theirs():
    """As `ours`. The adapters are those of PEFT, without its overhead."""
    import torch
    from transformers import AutoModelForSequenceClassification

    def add_adapter(layer, inputs, output):
        return output + inputs[0] @ layer.lora_A.T @ layer.lora_B.T

    model = AutoModelForSequenceClassification.from_pretrained(NAME, num_labels=2).train()
    model.bert.requires_grad_(False)
    for name, layer in model.named_modules():
        if name.endswith((".query", ".value")):
            layer.lora_A = torch.nn.Parameter(0.03 * torch.randn(RANK, layer.in_features))
            layer.lora_B = torch.nn.Parameter(torch.zeros(layer.out_features, RANK))
            layer.register_forward_hook(add_adapter)
    learning = [p for p in model.parameters() if p.requires_grad]
    optimizer = torch.optim.AdamW(learning, 1e-4, fused=True)
    ids, labels = torch.tensor(IDS), torch.tensor(LABELS)

    def step():
        optimizer.zero_grad()
        model(ids, labels=labels).loss.backward()
        optimizer.step()

    return model, step


def verify(model, twin):
    """Compare the logits and the gradients without dropout, for the same weights."""
    import torch

    from benchmarks.race import assert_agree

    twin.load_state_dict({name: torch.tensor(t) for name, t in model.state_dict().items()})
    twin.zero_grad()
    logits = twin.eval()(torch.tensor(IDS)).logits
    logits[:, 0].sum().backward()
    twin.train()
    assert_agree("LoRA's logits", model.forward({"input_ids": IDS})["logits"], logits.detach())
    model.backward({"logits": np.tile([1.0, 0.0], (BATCH, 1))})
    for name, p in twin.named_parameters():
        if p.requires_grad:
            assert_agree(name, model._store.grad(name), p.grad)


def peak_memory(call):
    from benchmarks.process import PRINT_PEAK

    command = [sys.executable, "-c", _RUN.format(call=call) + PRINT_PEAK]
    done = subprocess.run(command, cwd=Path(__file__).parents[1], capture_output=True, check=True)
    return int(done.stdout.split()[-1])


def figures(rounds):
    from benchmarks.race import paired_ratio
    from benchmarks.report import Figure
    from nativenn.bench import measure

    (model, step), (twin, their_step) = ours("float32"), theirs()
    step()  # After it, no adapter is zero.
    verify(model, twin)
    sides = {"float32": step, "int8": ours("int8")[1], "PyTorch": their_step}
    timings, their_peak = measure(sides, rounds=rounds), peak_memory("theirs()")
    for weights in ("float32", "int8"):
        title, has_target = f"A LoRA step on MiniLM in {weights}", weights == "float32"
        ratio = paired_ratio(timings["PyTorch"], timings[weights])
        yield Figure(f"{title}, against PyTorch", ratio, least=1.5 if has_target else None)
        share = peak_memory(f"ours({weights!r})") / their_peak
        yield Figure(f"{title}: peak memory over PyTorch's", share, most=0.5)
