"""`Generator`: the tokens of `transformers`, streaming, stopping, and the folder's defaults."""

import numpy as np
import pytest

from nativenn import models, text
from nativenn._graph.replay import Replay
from nativenn.text._pieces import Pieces
from tests.text.folders import add_tokenizer, byte_tokenizer, edit_json, tiny

PROMPT = [7, 50, 120, 9, 200]
WINDOW = {"use_sliding_window": True, "sliding_window": 6, "max_window_layers": 1}


@pytest.fixture
def folder(tmp_path):
    tiny(tmp_path, "llama", "ForCausalLM")
    add_tokenizer(tmp_path)
    return tmp_path


@pytest.mark.parametrize(
    ("family", "settings"), [("gpt2", {}), ("llama", {}), ("qwen2", WINDOW), ("qwen3", {})]
)
def test_greedy_tokens_are_those_of_transformers(tmp_path, torch, family, settings):
    theirs = tiny(tmp_path, family, "ForCausalLM", **settings)
    options = {"max_new_tokens": 100, "repetition_penalty": 1.2}
    edit_json(tmp_path / "generation_config.json", **options)
    wanted = theirs.generate(torch.tensor([PROMPT]), **options)[0, len(PROMPT) :]
    assert text.Generator(tmp_path).generate_ids(PROMPT) == wanted.tolist()


def fallback_tokenizer():
    """As Llama 2's: a space is part of a word, and an unknown character is spelled in bytes."""
    tokenizers = pytest.importorskip("tokenizers")
    words, decoders = ["▁", "a", "b", *(f"<0x{i:02X}>" for i in range(256))], tokenizers.decoders
    model = tokenizers.models.BPE({w: i for i, w in enumerate(words)}, [], byte_fallback=True)
    tokenizer = tokenizers.Tokenizer(model)
    tokenizer.normalizer = tokenizers.normalizers.Replace(" ", "▁")
    steps = decoders.Replace("▁", " "), decoders.ByteFallback(), decoders.Fuse()
    tokenizer.decoder = decoders.Sequence([*steps, decoders.Strip(" ", 1)])
    return tokenizer


def streamed(tokenizer, written, stop=(), cut=0):
    ids = tokenizer.encode(written, add_special_tokens=False).ids
    pieces, texts = Pieces(tokenizer.decode, tokenizer.encode("aé").ids, stop), []
    for token in ids[: len(ids) - cut]:
        texts += [] if pieces.has_stopped else [pieces.add(token)]
    return [piece for piece in (*texts, pieces.finish()) if piece]


@pytest.mark.parametrize("make", [byte_tokenizer, fallback_tokenizer])
def test_streaming_splits_no_character(make):
    assert streamed(make(), " a 🙂🙂é b") == list(" a 🙂🙂é b")
    assert streamed(make(), "🙂é🙂", cut=1) == ["🙂", "é"]


@pytest.mark.parametrize(
    ("written", "stop", "wanted"),
    [
        ("abaab ba", ["aab"], ["ab"]),
        ("ab🙂🙂b", ["🙂b", "zz"], ["a", "b", "🙂"]),
        ("baa", ["aab"], ["b", "aa"]),
        ("bab", ["ab", "bab"], []),
    ],
)
def test_no_part_of_a_stop_string_is_shown(written, stop, wanted):
    assert streamed(byte_tokenizer(), written, stop) == wanted


def test_text_pieces_and_ids_agree(folder):
    generator, options = text.Generator(folder), {"temperature": 1, "seed": 1, "max_tokens": 60}
    ids, whole = generator.generate_ids("Hi", **options), generator.generate("Hi", **options)
    assert whole == byte_tokenizer().decode(ids).rstrip("\ufffd")
    assert "".join(generator.stream("Hi", **options)) == whole
    stop = next(letter for letter in whole[10:] if letter.isascii())
    assert generator.generate("Hi", stop=stop, **options) == whole.partition(stop)[0]
    (number,) = byte_tokenizer().encode(stop, add_special_tokens=False).ids
    for each in stop, [number]:
        assert generator.generate_ids("Hi", stop=each, **options) == ids[: ids.index(number) + 1]


def test_defaults_come_from_the_folder(folder):
    generator, file = text.Generator(folder), folder / "generation_config.json"
    greedy = generator.generate_ids(PROMPT, max_tokens=20)
    settings = {"temperature": 2.0, "top_k": 9, "top_p": 0.9}
    sampled = generator.generate_ids(PROMPT, max_tokens=20, seed=0, **settings)
    assert sampled != greedy == generator.generate_ids(PROMPT, max_tokens=20, temperature=0)

    edit_json(file, max_new_tokens=20, **settings)
    assert text.Generator(folder).generate_ids(PROMPT) == greedy
    edit_json(file, do_sample=True)
    assert text.Generator(folder).generate_ids(PROMPT, seed=0) == sampled
    edit_json(file, eos_token_id=[299, greedy[0]], num_beams=4)
    with pytest.warns(UserWarning, match="num_beams"):
        generator = text.Generator(folder)
    assert generator.generate_ids(PROMPT, temperature=0) == greedy[:1]
    assert generator.generate(PROMPT, temperature=0) == ""


def test_the_models_length(folder):
    generator = text.Generator(folder)
    assert len(generator.generate_ids([5] * 120)) == 9
    with pytest.raises(ValueError, match="129 tokens, but the model takes at most 128"):
        generator.stream("a" * 128)


def test_ctrl_c_leaves_it_usable(folder, monkeypatch):
    generator, run, passes = text.Generator(folder), Replay.run, iter(range(3))
    wanted = text.Generator(folder).generate("Hello", max_tokens=20)

    def interrupted(replay):
        run(replay)
        if next(passes, None) is None:
            raise KeyboardInterrupt

    with monkeypatch.context() as patch:
        patch.setattr(Replay, "run", interrupted)
        with pytest.raises(KeyboardInterrupt):
            generator.generate("Help", max_tokens=20)
    assert generator.generate("Hello", max_tokens=20) == wanted


def test_a_checkpoint_holds_the_tokenizer_and_the_template(folder, tmp_path_factory):
    pytest.importorskip("jinja2")
    file, messages = tmp_path_factory.mktemp("saved") / "a", [{"role": "user", "content": "é"}]
    wanted = text.Generator(folder, weights="int8").generate(messages, max_tokens=20)
    for saved, asked in ("int8", None), (None, "int8"):
        models.from_pretrained(folder, weights=saved).save(file)
        assert text.Generator(file, weights=asked).generate(messages, max_tokens=20) == wanted


def test_bad_arguments(folder):
    generator = text.Generator(folder)
    for prompt, options, message in [
        ([], {}, "not empty"),
        ([300], {}, "vocabulary"),
        (np.ones((1, 2), int), {}, "token id"),
        (b"a", {}, "a prompt is"),
        ("a", {"stop": [""]}, "empty string"),
        ("a", {"temperature": -1}, "temperature"),
        ("a", {"variables": {"tools": [1]}}, "needs messages"),
    ]:
        with pytest.raises((TypeError, ValueError), match=message):
            generator.stream(prompt, **options)
    with pytest.raises(ValueError, match="from_pretrained"):
        text.Generator(models.mlp())
    (folder / "tokenizer.json").unlink()
    with pytest.raises(ValueError, match=r"no tokenizer\.json"):
        text.Generator(folder).generate("a")
