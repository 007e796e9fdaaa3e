"""SmolLM2-135M-Instruct beside llama.cpp: reading, writing, accuracy, memory and a cold start.

Both sides work on token ids. Without ``llama-cpp-python`` and ``gguf``, there are no figures.
"""

import statistics
import subprocess
import sys
import tempfile
import time
from functools import partial
from importlib.util import find_spec
from itertools import cycle
from pathlib import Path
from pydoc_data.topics import topics

import numpy as np
from huggingface_hub import hf_hub_download
from tokenizers import Tokenizer

import nativenn
from benchmarks.race import paired_ratio
from benchmarks.report import Figure
from nativenn import models, nn
from nativenn.bench import measure

MODEL = "HuggingFaceTB/SmolLM2-135M-Instruct"
PEER_FORMATS = {"int8": "Q8_0", "int4": "Q4_0"}
PROMPT, SHORT, LONG, WRITTEN = 512, 16, 1024, 32
LARGE = 512 << 20  # bytes, which no cache holds
# A wrong position or a lost token moves the divergence to order 1, and float16 to about 1e-5.
SAME_MODEL = 1e-3

_OUR_START = """
from nativenn import models, nn
decoder = models.Decoder(nn.load({path!r}))
print(decoder.generate({ids}, max_tokens=1, temperature=0)[0], flush=True)
decoder.generate({more}, max_tokens={written}, temperature=0)
"""
_THEIR_START = """
from benchmarks.llama_cpp_peer import Peer
peer = Peer({path!r}, len({more}) + {written}, {threads})
print(peer.read({ids}, 0).argmax(), flush=True)
peer.write(peer.read({more}, 0).argmax(), len({more}), {written} - 1)
"""
_PRINT_PEAK = "print(*[line.split()[1] for line in open('/proc/self/status') if 'VmHWM' in line])"


def prose(count):
    """Return tokens of Python's language reference, which every Python carries."""
    tokenizer = Tokenizer.from_file(hf_hub_download(MODEL, "tokenizer.json"))
    if hasattr(tokenizer, "compile"):  # tokenizers 1.0 and later
        tokenizer = tokenizer.compile()
    return list(
        tokenizer.encode(" ".join(topics["objects"].split() + topics["naming"].split())).ids
    )[:count]


def divergence(exact, logits):
    """Return the mean KL divergence of the second rows' distributions from the first's."""

    def log_softmax(rows):
        shifted = rows - rows.max(-1, keepdims=True)
        return shifted - np.log(np.exp(shifted).sum(-1, keepdims=True))

    p, q = log_softmax(exact), log_softmax(logits)
    return float((np.exp(p) * (p - q)).sum(-1, dtype=np.float64).mean())


def require_same(what, exact, logits, most=SAME_MODEL):
    if not (found := divergence(exact, logits)) <= most:
        raise AssertionError(f"{what}: the divergence is {found:.1e}, which is over {most:.1e}")


def write_files(folder, ids):
    """Write each side's checkpoints, and return the logits of float32 for ``ids``."""
    from benchmarks import llama_cpp_peer as llama

    model, halves = models.from_pretrained(MODEL), folder / "F16.gguf"
    exact = model.predict(np.array([ids]))["logits"][0]
    llama.write_float16(hf_hub_download(MODEL, "config.json"), model.state_dict(), halves)
    peer = llama.Peer(halves, len(ids), nativenn.get_num_threads())
    require_same("llama.cpp in float16", exact[:64], peer.read(ids[:64], 0, every_position=True))
    for format, kind in PEER_FORMATS.items():
        models.from_pretrained(MODEL, weights=format).save(folder / f"{format}.safetensors")
        llama.quantize(halves, folder / f"{kind}.gguf", kind)
    return exact


def against_the_best(ours, peers, rounds, others=None):
    """Return the quicker peer's time over ours, and all timings."""
    theirs = {f"peer {i}": peer for i, peer in enumerate(peers)}
    timings = measure({"ours": ours, **theirs, **(others or {})}, rounds=rounds)
    best = min(theirs, key=lambda name: timings[name].median)
    timings["peer"] = timings[best]
    return paired_ratio(timings[best], timings["ours"]), timings


def rates(tokens, timings):
    ours, theirs = (tokens / timings[side].median for side in ("ours", "peer"))
    return f"{ours:.0f} and {theirs:.0f} tokens a second"


def reading(format, decoder, peers, ids, rounds):
    prompts = cycle([ids[:PROMPT], ids[1 : PROMPT + 1]])  # which share no prefix
    theirs = [partial(peer.read, ids[:PROMPT], 0) for peer in peers]
    ratio, timings = against_the_best(lambda: decoder.logits(next(prompts)), theirs, rounds)
    isa = nativenn.get_backend("native").info()["instruction set"]
    targets = {"int8": 3, "int4": 2} if "vnni" in isa else {"int8": 1.5, "int4": 1.2}
    name = f"A prompt of {PROMPT}, {format} over {PEER_FORMATS[format]} ({rates(PROMPT, timings)})"
    return Figure(name, ratio, targets[format])


def writing(format, model, decoder, peers, ids, rounds):
    """The target is either ratio: over the peer, or of the bytes read to the memory's rate."""
    start = len(ids) - 1
    for peer in peers:
        peer.read(ids[:start], 0)
    ours = partial(decoder.generate, ids, max_tokens=WRITTEN, temperature=0)
    theirs = [partial(peer.write, ids[-1], start, WRITTEN) for peer in peers]
    backend = model.backend
    large = backend.zeros((LARGE // 4 // 8192, 8192))
    plain_reads = {
        "sum": partial(backend.reduce_sum, large, axis=1),
        "product": partial(backend.linear, large[0], large),
    }
    ratio, timings = against_the_best(ours, theirs, rounds, plain_reads)
    weights = sum(t.nbytes for t in model._store.packed.tensors.values())
    token_bytes = sum(t[0, :, 0].nbytes for t in decoder._sequence._tensors.all)
    read = WRITTEN * (weights + token_bytes * (start + WRITTEN / 2))
    share = read / LARGE * min(paired_ratio(timings[name], timings["ours"]) for name in plain_reads)
    what = f"Writing after {len(ids):,} tokens, {format}"
    by_rate = ratio < 1.2 and share >= 0.85
    name = f"{what} over {PEER_FORMATS[format]} ({rates(WRITTEN, timings)})"
    yield Figure(name, ratio, None if by_rate else 1.2)
    yield Figure(f"{what}: share of the memory's rate", share, 0.85 if by_rate else None)


def cold_start(code):
    """Return the seconds until a new process prints its token, that token, and its peak in KB."""
    begun = time.perf_counter()
    command = [sys.executable, "-c", code + _PRINT_PEAK]
    with subprocess.Popen(command, stdout=subprocess.PIPE) as process:
        token = int(process.stdout.readline())
        return time.perf_counter() - begun, token, int(process.stdout.read())


def processes(folder, ids, exact, rounds):
    """A process writes one token, then reads a long prompt and writes on, which sets its peak."""
    fields = {"ids": ids[:SHORT], "more": ids[1 : PROMPT + 1], "written": WRITTEN}
    fields["threads"] = nativenn.get_num_threads()
    programs = (
        _OUR_START.format(path=str(folder / "int8.safetensors"), **fields),
        _THEIR_START.format(path=str(folder / "Q8_0.gguf"), **fields),
    )
    runs = np.array([[cold_start(code) for code in programs] for _ in range(rounds)])
    seconds, tokens, peaks = runs.transpose(2, 1, 0)
    if not np.isin(tokens, np.argsort(exact[SHORT - 1])[-2:]).all():
        raise AssertionError(f"a cold process wrote an unlikely token: {tokens}")
    ours, theirs = map(statistics.median, seconds)
    name = f"From a cold process to the first token, int8 over Q8_0 ({ours:.2f} and {theirs:.2f} s)"
    yield Figure(name, statistics.median(seconds[0] / seconds[1]), most=1.5)
    ours, theirs = peaks.max(1) / 1024
    name = f"Peak memory, int8 over Q8_0 ({ours:.0f} and {theirs:.0f} MB)"
    yield Figure(name, ours / theirs, most=1.5)


def one_format(format, folder, ids, exact, rounds):
    from benchmarks.llama_cpp_peer import Peer

    kind, threads = PEER_FORMATS[format], nativenn.get_num_threads()
    model = nn.load(folder / f"{format}.safetensors")
    decoder = models.Decoder(model)
    peers = [Peer(folder / f"{kind}.gguf", LONG + WRITTEN, threads, on) for on in (True, False)]
    logits = model.predict(np.array([ids[:PROMPT]]))["logits"][0]
    ours = divergence(exact, logits)
    theirs = divergence(exact, peers[0].read(ids[:PROMPT], 0, every_position=True))
    name = f"Mean KL divergence from float32, {format} over {kind} ({ours:.4f} and {theirs:.4f})"
    yield Figure(name, ours / theirs, most=1.5)
    # Inputs are rounded to bytes, where a change in the last bit can flip one.
    lengths = range(PROMPT - WRITTEN, PROMPT + 1)
    cached = np.array([decoder.logits(ids[:length]) for length in lengths])
    require_same(f"the cache in {format}", logits[-len(lengths) :], cached, 0.01)
    yield reading(format, decoder, peers, ids, rounds)
    for length in (SHORT, LONG):
        yield from writing(format, model, decoder, peers, ids[:length], rounds)


def figures(rounds):
    if not (find_spec("llama_cpp") and find_spec("gguf")):
        print("\nGeneration is left out: its peer needs `pip install llama-cpp-python gguf`.")
        return
    ids = prose(LONG)
    with tempfile.TemporaryDirectory() as name:
        folder = Path(name)
        exact = write_files(folder, ids[:PROMPT])
        for format in PEER_FORMATS:
            yield from one_format(format, folder, ids, exact, rounds)
        if sys.platform == "linux":
            yield from processes(folder, ids, exact, rounds)
