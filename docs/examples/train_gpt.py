"""Train a small GPT on the characters of a text file, and let it write some more."""

import argparse
import codecs
import io
from pathlib import Path

import numpy as np

from nativenn import models, nn, optim


def read_text(path, encoding=None):
    """Return a file's text with plain line ends. It is UTF-8 unless it or the caller says not."""
    data = Path(path).expanduser().read_bytes()
    marked = data.startswith((codecs.BOM_UTF16_LE, codecs.BOM_UTF16_BE))
    encoding = encoding or ("utf-16" if marked else "utf-8")
    advice = "name its encoding, as in --encoding cp1252 or --encoding utf-16-le"
    try:
        text = io.TextIOWrapper(io.BytesIO(data), encoding).read().removeprefix("\ufeff")
    except UnicodeError as error:
        raise ValueError(f"{path} is not {encoding} text ({error}); {advice}") from None
    if "\0" in text:
        raise ValueError(f"{path} holds zero bytes, so it is not {encoding} text; {advice}")
    return text


def train(ids, vocabulary, *, steps, batch_size, length, seed, **network):
    """Return a model that has learned from random windows of ``ids``, and each step's loss."""
    model = models.gpt(vocabulary, length=length, seed=seed, **network)
    rng = np.random.default_rng(seed)
    optimizer = optim.AdamW(optim.cosine(3e-3, steps, warmup=steps // 20))
    trainer = nn.Trainer(model, nn.CrossEntropyLoss(axis=-1), optimizer, clip_norm=1.0)
    windows, losses = np.lib.stride_tricks.sliding_window_view(ids, length + 1), []
    for step in range(1, steps + 1):
        batch = windows[rng.integers(len(windows), size=batch_size)]
        losses.append(trainer.step(batch[:, :-1], batch[:, 1:]))
        if step % 100 == 0 or step == steps:
            print(f"step {step}: loss {np.mean(losses[-100:]):.3f}", flush=True)
    return model, losses


def sample(model, ids, count, temperature, seed):
    """Return ``ids`` with ``count`` more."""
    decoder, rng = models.Decoder(model), np.random.default_rng(seed)
    ids, end = list(ids), len(ids) + count
    while len(ids) < end:
        # Writing stops when the model's length is full, and starts again from the last half.
        context = ids[-((decoder.max_length + 1) // 2) :]
        ids += decoder.generate(
            context, max_tokens=end - len(ids), temperature=temperature, seed=rng.integers(2**32)
        )
    return ids


def run(file, encoding, prompt, count, temperature, **training):
    text, length = read_text(file, encoding), training["length"]
    if len(text) <= length:
        raise ValueError(
            f"{file} has {len(text)} characters, but --length {length} needs at least {length + 1}"
        )
    alphabet, prompt = sorted(set(text)), prompt or text[:1]
    numbers = {character: i for i, character in enumerate(alphabet)}
    if unknown := sorted(set(prompt) - numbers.keys()):
        raise ValueError(f"the prompt has {''.join(unknown)!r}, which {file} never uses")
    print(f"{len(text):,} characters, of {len(alphabet)} kinds")

    model, losses = train(np.array([numbers[c] for c in text]), len(alphabet), **training)
    ids = sample(model, [numbers[c] for c in prompt], count, temperature, training["seed"])
    print(written := "".join(alphabet[i] for i in ids))
    return losses, written


def positive(text):
    if (number := int(text)) < 1:
        raise ValueError(text)
    return number


def main(arguments=None):
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("file", help="the text to learn from")
    parser.add_argument("--encoding", help="by default UTF-8, or UTF-16 with a byte order mark")
    parser.add_argument("--prompt", help="how the sample starts; by default as the file does")
    parser.add_argument("--count", type=positive, default=400, help="how many characters to write")
    parser.add_argument("--temperature", type=float, default=0.8, help="0 takes the likeliest")
    sizes = {"steps": 1000, "batch-size": 16, "length": 64, "width": 128, "depth": 3, "heads": 4}
    for name, default in sizes.items():
        parser.add_argument(f"--{name}", type=positive, default=default, help=f"default: {default}")
    parser.add_argument("--seed", type=int, default=0)
    parser.add_argument("--backend", default="native")
    options = parser.parse_args(arguments)
    if not options.temperature >= 0:
        parser.error(f"--temperature is {options.temperature}, but must be at least 0")
    try:
        return run(**vars(options))
    except (OSError, LookupError, ValueError) as error:
        parser.error(str(error))


if __name__ == "__main__":
    main()
