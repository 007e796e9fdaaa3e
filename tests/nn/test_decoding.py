"""`models.Decoder`: its cache gives the logits of one pass without one."""

import gc
import itertools
import weakref
from concurrent.futures import ThreadPoolExecutor

import numpy as np
import pytest

import nativenn
from nativenn import models, nn, ops, optim
from nativenn._graph.workspace import Workspace
from nativenn.backends.native import NativeBackend
from nativenn.models._sampling import Sampler
from nativenn.nn._layers.cache import causal_attention, positions
from nativenn.nn._model import decoding
from tests.bounds import assert_exact, assert_within
from tests.nn.support import SAME_FORMULA

VOCABULARY = 23


class Grouped(nn.Module):
    """Two layers of four heads that share two heads of keys. The second may have a window."""

    max_length, vocab_size = 2000, VOCABULARY

    def __init__(self, window=None):
        self.windows = None, window
        self.tokens = nn.Embedding(VOCABULARY, 16)
        self.projections = [nn.Linear(32), nn.Linear(32)]
        self.head = nn.Linear(VOCABULARY)

    def forward(self, ids, *, cache=None):
        x = self.tokens(ids) + ops.sin(positions(ids, cache)[:, None] * np.linspace(0.1, 2, 16))
        for project, window in zip(self.projections, self.windows, strict=True):
            heads = project(x).reshape(*ids.shape, 8, 4).transpose(0, 2, 1, 3)
            y = causal_attention(*ops.split(heads, [4, 6], 1), cache, window=window)
            x = x + y.transpose(0, 2, 1, 3).reshape(x.shape)
        return {"logits": self.head(x)}


def grouped(window=None, backend="native"):
    return nn.Model(Grouped(window), nn.Input((4,), "int64"), dtype="float64", backend=backend)


def gpt(length=40):
    return models.gpt(VOCABULARY, width=8, depth=2, heads=2, length=length, dtype="float64")


def one_pass(model, ids):
    output = model.predict(np.array([ids]))
    return (output["logits"] if isinstance(output, dict) else output)[0]


def assert_logits(decoder, model, ids):
    assert_within(decoder.logits(ids), one_pass(model, ids)[-1], SAME_FORMULA)


@pytest.fixture
def small_classes(monkeypatch):
    monkeypatch.setattr(decoding, "PIECE", 4)
    monkeypatch.setattr(decoding, "SPARE", 2)


class Counting(NativeBackend):
    """It notes how many tokens each update writes, and may be told to fail at some call."""

    def __init__(self):
        super().__init__()
        self.written, self.fails_at = [], None

    def _update_slice(self, out, x, values, start, axis):
        assert out is x
        self.written.append(values.shape[axis])
        if len(self.written) == self.fails_at:
            out[:, :, int(start) :] = np.nan
            raise KeyboardInterrupt
        super()._update_slice(out, x, values, start, axis)


@pytest.mark.parametrize("make", [lambda: gpt(1100), grouped, lambda: grouped(100)])
def test_prompts_whole_and_in_pieces_around_each_class_of_sizes(make, rng):
    model, ids = make(), rng.integers(VOCABULARY, size=1100).tolist()
    expected = one_pass(model, ids)
    lengths = sorted({2**n + step for n in range(1, 11) for step in (-1, 0, 1)} | {130, 1100})
    in_pieces, whole = models.Decoder(model), models.Decoder(model)
    for length in lengths:
        whole.logits([(ids[0] + 1) % VOCABULARY])
        for decoder in (in_pieces, whole):
            assert_within(decoder.logits(ids[:length]), expected[length - 1], SAME_FORMULA)


@pytest.mark.usefixtures("small_classes")
@pytest.mark.parametrize("name", ["reference", "numpy", "native", "torch"])
def test_any_series_of_prompts_on_each_backend(name, rng):
    if name == "torch":
        pytest.importorskip("torch")
    decoder, model, ids = models.Decoder(grouped(3, name)), grouped(3), []
    for _ in range(12):
        ids = ids[: len(ids) - rng.choice([0, 0, 1, 3])]
        ids += rng.integers(VOCABULARY, size=rng.choice([1, 1, 2, 4, 5])).tolist()
        assert_logits(decoder, model, ids)


def test_a_window_counts_the_querys_own_key():
    v = np.array([1.0, 2, 4, 8]).reshape(1, 1, 4, 1)
    attend = nativenn.compile(lambda v, m: causal_attention(v * 0, v, v, None, window=2, mask=m))
    assert_exact(attend(v, np.ones(4, bool)).ravel(), [1, 1.5, 3, 6])
    assert_exact(attend(v, np.array([1, 0, 1, 1], bool)).ravel(), [1, 1, 4, 6])


def test_only_new_tokens_are_computed_and_a_token_binds_nothing(monkeypatch):
    backend = Counting()
    decoder = models.Decoder(grouped(backend=backend))
    decoder.logits([1, 2, 3, 4, 5])
    decoder.logits([1, 2, 3, 9, 9, 9])
    decoder.logits([1, 2, 3])
    monkeypatch.setattr(Workspace, "bind", None)
    assert len(decoder.generate([1, 2, 3, 4], max_tokens=50)) == 50
    assert backend.written[::4] == [5, 3, *[1] * 51]


@pytest.mark.usefixtures("small_classes")
def test_growing_traces_nothing_anew(monkeypatch):
    traces, plan = [], decoding._plan
    monkeypatch.setattr(decoding, "_plan", lambda *args: traces.append(1) or plan(*args))
    decoder = models.Decoder(gpt())
    for length in range(3, 40, 3):
        decoder.generate([length % 2] * length, max_tokens=2)
    assert len(traces) == 2


@pytest.mark.usefixtures("small_classes")
@pytest.mark.parametrize("call", [1, 4, 7, 14])
def test_it_is_usable_after_an_interrupt(call):
    backend, ids = Counting(), list(range(12))
    model = grouped(backend=backend)
    decoder, backend.fails_at = models.Decoder(model), call
    with pytest.raises(KeyboardInterrupt):
        decoder.generate(ids, max_tokens=3)
    assert_logits(decoder, model, ids)


@pytest.mark.usefixtures("small_classes")
def test_it_is_usable_after_an_interrupt_while_it_grows(monkeypatch):
    model, side_by_side = gpt(), decoding.side_by_side

    def interrupted(*args):
        yield from itertools.islice(side_by_side(*args), 2)
        raise KeyboardInterrupt

    decoder = models.Decoder(model)
    decoder.logits([1, 2, 3])
    monkeypatch.setattr(decoding, "side_by_side", interrupted)
    with pytest.raises(KeyboardInterrupt):
        decoder.logits([1, 2, 3] * 9)
    monkeypatch.setattr(decoding, "side_by_side", side_by_side)
    assert_logits(decoder, model, [1, 2, 3, 4])
    assert_logits(decoder, model, [1, 2, 3] * 9)


def test_it_follows_the_weights():
    model, ids = gpt(), [1, 2, 3, 4]
    decoder = models.Decoder(model)
    decoder.logits(ids)
    nn.Trainer(model, nn.CrossEntropyLoss(axis=-1), optim.Adam(0.1)).step([ids], [ids])
    assert_logits(decoder, model, ids)
    weight = model.parameters()["tokens.weight"]
    decoder.logits(ids)
    weight[1] *= -1
    del weight
    assert_logits(decoder, model, ids)


def test_streams_may_interleave_and_run_in_threads():
    decoder = models.Decoder(grouped())

    def stream(first):
        return decoder.stream([first, 2, 3], max_tokens=9, seed=first)

    alone = [list(stream(first)) for first in range(4)]
    assert list(map(list, zip(*zip(*map(stream, range(4)), strict=True), strict=True))) == alone
    with ThreadPoolExecutor(4) as pool:
        assert list(pool.map(lambda first: list(stream(first)), range(4))) == alone


def test_greedy_tokens_are_the_likeliest_until_the_length_is_full():
    model = gpt(12)
    decoder = models.Decoder(model)
    ids = [5, 6, *decoder.generate([5, 6], temperature=0)]
    assert len(ids) == 13
    assert_exact(one_pass(model, ids[:-1]).argmax(1)[1:], ids[2:])
    assert decoder.generate([5, 6], temperature=0, stop=[ids[2]]) == ids[2:3]
    assert decoder.generate([5, 6], max_tokens=0) == []


def test_a_quantized_model_that_was_saved_generates(tmp_path):
    model = nn.quantize(models.gpt(VOCABULARY, width=32, depth=1, heads=2, length=9))
    model.save(tmp_path / "gpt.safetensors")
    ids = [3, *models.Decoder(nn.load(tmp_path / "gpt.safetensors")).generate([3], temperature=0)]
    assert_exact(one_pass(model, ids[:-1]).argmax(1), ids[1:])


def test_a_dropped_decoder_frees_its_cache_at_once():
    decoder = models.Decoder(gpt())
    decoder.generate([1, 2], max_tokens=2)
    tensor = weakref.ref(decoder._sequence._tensors.all[0])
    gc.disable()
    try:
        del decoder
        assert tensor() is None
    finally:
        gc.enable()


@pytest.mark.parametrize(
    ("ids", "options", "error", "message"),
    [
        ([], {}, ValueError, "not empty"),
        ([[1]], {}, ValueError, r"shape \(1, 1\)"),
        ([1.0], {}, TypeError, "must be integers"),
        ("abc", {}, TypeError, "ids"),
        ([1, 23], {}, ValueError, "holds 23, but the vocabulary has 0 to 22"),
        ([-1], {}, ValueError, "holds -1"),
        ([1] * 41, {}, ValueError, "has 41 tokens, but the model takes at most 40"),
        ([1], {"temperature": -1}, ValueError, "temperature"),
        ([1], {"temperature": np.nan}, ValueError, "temperature"),
        ([1], {"top_k": -1}, ValueError, "top_k"),
        ([1], {"top_p": 1.5}, ValueError, "top_p"),
        ([1], {"repetition_penalty": 0}, ValueError, "repetition_penalty"),
        ([1], {"max_tokens": 1.5}, TypeError, "max_tokens"),
        ([1], {"stop": 3}, TypeError, "list of token ids"),
        ([1], {"stop": "."}, TypeError, "an id in stop"),
    ],
)
def test_wrong_arguments_are_refused_at_the_call(ids, options, error, message):
    with pytest.raises(error, match=message):
        models.Decoder(gpt()).stream(ids, **options)


@pytest.mark.parametrize("model", ["gpt2", nn.Model([nn.Linear(2)], 3)])
def test_other_models_are_refused(model):
    with pytest.raises(TypeError, match="must predict next tokens"):
        models.Decoder(model)


def sampler(temperature=1.0, top_k=0, top_p=1.0, repetition_penalty=1.0):
    return Sampler("generate", temperature, top_k, top_p, repetition_penalty, 0)


@pytest.mark.parametrize(
    ("options", "expected"),
    [
        ({}, [8, 4, 2, 1, 1]),
        ({"temperature": 0.5}, [64, 16, 4, 1, 1]),
        ({"temperature": 1e-300}, [1, 0, 0, 0, 0]),
        ({"top_k": 2}, [8, 4, 0, 0, 0]),
        ({"top_k": 4}, [8, 4, 2, 1, 1]),  # Equal logits stay together.
        ({"top_k": 10**6}, [8, 4, 2, 1, 1]),
        ({"top_p": 0.8}, [8, 4, 2, 0, 0]),
        ({"top_p": 0.0}, [1, 0, 0, 0, 0]),
        ({"top_k": 3, "top_p": 0.8}, [8, 4, 0, 0, 0]),
        ({"repetition_penalty": 2}, [2, 2, 1, 1 / 4, 1 / 2]),
    ],
)
def test_tokens_are_drawn_with_their_chances(options, expected):
    tokens, draws = [700, 3, 256, 999, 255], 1500
    logits = np.full(1000, -np.inf, np.float32)
    logits[tokens] = np.log([4, 2, 1, 1 / 2, 1 / 2])
    choose = sampler(**options).choose
    counts = np.bincount([choose(logits.copy(), [700, 999, 700]) for _ in range(draws)], None, 1000)
    chances = np.zeros(1000)
    chances[tokens] = np.divide(expected, sum(expected))
    # A count lies within four standard deviations, but for one seed in thousands.
    assert_within(counts, draws * chances, 4 * np.sqrt(draws * chances * (1 - chances)))


def test_logits_that_are_not_numbers_are_an_error():
    with pytest.raises(ValueError, match="logits hold nan"):
        sampler(temperature=0).choose(np.array([1, np.nan, 2]), [0])
