"""Published voices on sentences that they have not seen, beside ONNX Runtime."""

import json
import statistics
from itertools import product
from pathlib import Path

import numpy as np
from huggingface_hub import hf_hub_download

from benchmarks.lengths import seconds_for_each
from benchmarks.peers import ONNX, runtime
from benchmarks.race import assert_agree
from benchmarks.report import Figure
from nativenn.onnx import InferenceSession

PIPER = "rhasspy/piper-voices", "en/en_US/ljspeech/medium/en_US-ljspeech-medium.onnx"
KOKORO = "onnx-community/Kokoro-82M-v1.0-ONNX"
TARGET = 1.2
SEEN = 3
"""How many other sentences come before those that are timed."""

# `tests/onnx/test_speech_and_detection.py` gives the reasons for these bounds.
_VOCODER, _SAME_SPECTRUM = 2e-3, 0.96

_WHO = "She", "The driver", "Our neighbour's daughter", "Nobody", "An old friend from school"
_DID = "left", "has forgotten", "was looking for", "finally repaired", "will never sell"
_WHAT = "it", "the keys", "that yellow bicycle", "a radio from the attic"
_WHEN = "", " today", " before breakfast", " while the others were asleep"


def phonemes(rng, count):
    """Return so many different sentences, each as a list of phonemes."""
    from piper.phonemize_espeak import EspeakPhonemizer

    texts = ["{} {} {}{}.".format(*parts) for parts in product(_WHO, _DID, _WHAT, _WHEN)]
    phonemizer = EspeakPhonemizer()
    chosen = rng.choice(texts, count, replace=False).tolist()
    return [phonemizer.phonemize("en-us", text)[0] for text in chosen]


def piper_feeds(sentences):
    """The noise is scaled to nothing, so that both runtimes say the same at the same length."""
    from piper.phoneme_ids import phonemes_to_ids

    config = json.loads(Path(hf_hub_download(PIPER[0], f"{PIPER[1]}.json")).read_bytes())
    for sentence in sentences:
        ids = phonemes_to_ids(sentence, config["phoneme_id_map"])
        scales = np.array([0, 1, 0], "f4")
        yield {"input": np.array([ids]), "input_lengths": np.array([len(ids)]), "scales": scales}


def kokoro_feeds(rng, sentences):
    """The voice is drawn at random, which changes the sound and not the work for each second."""
    tokenizer = json.loads(Path(hf_hub_download(KOKORO, "tokenizer.json")).read_bytes())
    vocabulary, style = tokenizer["model"]["vocab"], rng.normal(0, 0.1, (1, 256)).astype("f4")
    for sentence in sentences:
        ids = [0, *(vocabulary[sound] for sound in sentence if sound in vocabulary), 0]
        yield {"input_ids": np.array([ids]), "style": style, "speed": np.ones(1, "f4")}


def assert_same_samples(name, ours, theirs):
    assert_agree(name, ours, theirs, _VOCODER)


def assert_same_spectrum(name, ours, theirs):
    def log_spectra(sound):
        frames = np.lib.stride_tricks.sliding_window_view(sound.ravel(), 512)[::256]
        return np.log(np.abs(np.fft.rfft(frames * np.hanning(512))) + 1e-3).ravel()

    likeness = np.corrcoef(log_spectra(ours), log_spectra(theirs))[0, 1]
    if not likeness > _SAME_SPECTRUM:
        raise AssertionError(f"{name}: the spectra correlate by only {likeness:.3f}")


def voice(name, path, feeds, per_round, check):
    """Check the first sentences, and time each of the others once."""
    ours, theirs = InferenceSession(path), runtime(path)
    for feed in feeds[:SEEN]:
        check(name, ours.run(None, feed)[0], theirs.run(None, feed)[0])
    turns = [feeds[start : start + per_round] for start in range(SEEN, len(feeds), per_round)]
    times = np.array([[seconds_for_each(side, turn) for side in (theirs, ours)] for turn in turns])
    peer, new = times.transpose(1, 0, 2)
    # A round's whole time counts, with any trace that a sentence in it causes.
    ratio = statistics.median(peer.sum(1) / new.sum(1))
    title = f"{name} on new sentences ({1000 * new.mean():.0f} ms): {ONNX}'s time over ours"
    return Figure(title, ratio, TARGET)


def figures(rounds):
    rng, rounds = np.random.default_rng(0), min(rounds, 20)
    feeds = list(piper_feeds(phonemes(rng, SEEN + 6 * rounds)))
    yield voice("Piper", hf_hub_download(*PIPER), feeds, 6, assert_same_samples)
    feeds = list(kokoro_feeds(rng, phonemes(rng, SEEN + 2 * rounds)))
    path = hf_hub_download(KOKORO, "onnx/model.onnx")
    yield voice("Kokoro", path, feeds, 2, assert_same_spectrum)
