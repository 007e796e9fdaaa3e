"""`text.Embedder` beside sentence-transformers, from strings to vectors."""

import re
import time
import timeit
from functools import partial
from pydoc_data.topics import topics

import numpy as np

from benchmarks.race import assert_agree, paired_ratio
from benchmarks.report import Figure
from nativenn import get_backend, text
from nativenn.bench import Timing, measure

NAME = "sentence-transformers/all-MiniLM-L6-v2"
# The peer sorts its texts by length too. Small batches spare it padding, and its default is 32.
PEER_BATCHES = (12, 32)
LOWEST_COSINE = 0.995


def sentences(count):
    """Draw sentences of 15 to 400 characters from the language reference that Python carries."""
    prose = " ".join(" ".join(topics.values()).split())
    found = sorted(set(re.findall(r"(?<=\. )[A-Z][^.]{15,400}\.(?= )", prose)))
    return np.random.default_rng(0).choice(found, count, replace=False).tolist()


def long_calls(sides, rounds):
    """As `measure`, for calls of several seconds: one a turn, in at most three rounds."""
    times = {name: [] for name in sides}
    for _ in range(min(rounds, 3)):
        for name, call in sides.items():
            time.sleep(0.15)  # The last side's threads spin for a while.
            times[name].append(timeit.timeit(call, number=1))
    return {name: Timing(tuple(each)) for name, each in times.items()}


def figures(rounds):
    from sentence_transformers import SentenceTransformer

    peer = SentenceTransformer(NAME, device="cpu")
    ours = {"float32": text.Embedder(NAME), "int8": text.Embedder(NAME, weights="int8")}
    has_vnni = "vnni" in str(get_backend("native").info()).lower()
    targets = {"float32": 2, "int8": 4 if has_vnni else 2.5}
    for count in (1000, 16, 1):
        texts = sentences(count)
        wanted = peer.encode(texts)
        assert_agree("MiniLM's vectors", ours["float32"].encode(texts), wanted)
        assert (ours["int8"].encode(texts) * wanted).sum(1).min() > LOWEST_COSINE
        sides = {name: partial(embedder.encode, texts) for name, embedder in ours.items()}
        peers = {f"{size}": partial(peer.encode, texts, batch_size=size) for size in PEER_BATCHES}
        timings = (long_calls if count == 1000 else measure)(sides | peers, rounds=rounds)
        for name in ours:
            ratio = min(paired_ratio(timings[side], timings[name]) for side in peers)
            title = f"MiniLM in {name} on {count:,} of the sentences, against sentence-transformers"
            yield Figure(title, ratio, targets[name] if count == 1000 else None)
