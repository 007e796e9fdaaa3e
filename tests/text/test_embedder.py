"""`Embedder` gives the vectors of `sentence-transformers`, whatever a text's neighbours."""

import json
from concurrent.futures import ThreadPoolExecutor

import numpy as np
import pytest

import nativenn
from nativenn import models, text
from nativenn.nn._model.network import Outputs
from tests.bounds import assert_exact
from tests.text.folders import SAME_AS_TRANSFORMERS, add_tokenizer, edit_json, tiny

TEXTS = ["A cat.", "", "Long. " * 40, " Grüße 🙂", "A dog.", "Two of THEM sat on a mat.", "x"]
MODES = ["cls", "max", "mean", "mean_sqrt_len_tokens", "weightedmean", "lasttoken"]


def add_modules(folder, *kinds, **pooling):
    paths = {"Transformer": "", "Pooling": "1_Pooling"}
    modules = [
        {
            "name": kind,
            "path": paths.get(kind, kind),
            "type": f"sentence_transformers.models.{kind}",
        }
        for kind in ("Transformer", "Pooling", *kinds)
    ]
    (folder / "modules.json").write_text(json.dumps(modules))
    (folder / "1_Pooling").mkdir(exist_ok=True)
    edit_json(folder / "1_Pooling/config.json", embedding_dimension=32, **pooling)


def assert_same(folder):
    theirs = pytest.importorskip("sentence_transformers").SentenceTransformer(str(folder))
    wanted, embedder = theirs.encode(TEXTS), text.Embedder(folder)
    for size in 1, 3, 32:
        found = embedder.encode(TEXTS, batch_size=size)
        np.testing.assert_allclose(found, wanted, **SAME_AS_TRANSFORMERS)


@pytest.fixture
def folder(tmp_path):
    tiny(tmp_path, "bert")
    add_tokenizer(tmp_path, template=None)
    return tmp_path


@pytest.mark.parametrize(
    ("family", "head"),
    [("bert", "ForMaskedLM"), ("roberta", ""), ("distilbert", ""), ("qwen3", "ForCausalLM")],
)
def test_each_family_without_modules(tmp_path, family, head):
    tiny(tmp_path, family, head)
    add_tokenizer(tmp_path, template=None)
    edit_json(tmp_path / "tokenizer_config.json", model_max_length=100)
    assert_same(tmp_path)


@pytest.mark.parametrize(
    ("kinds", "pooling"),
    [
        ((), {"pooling_mode": MODES[::-1]}),
        (("Normalize",), {"pooling_mode_max_tokens": True, "pooling_mode_cls_token": True}),
    ],
)
def test_the_folders_pooling_length_case_and_prompt(folder, kinds, pooling):
    add_modules(folder, *kinds, **pooling)
    edit_json(folder / "sentence_bert_config.json", max_seq_length=20, do_lower_case=True)
    prompts = {"prompts": {"query": "Q: "}, "default_prompt_name": "query"}
    edit_json(folder / "config_sentence_transformers.json", **prompts)
    assert_same(folder)


def test_other_modules_are_refused(folder):
    add_modules(folder, "Dense")
    with pytest.raises(ValueError, match="lists Transformer, Pooling, Dense"):
        text.Embedder(folder)


@pytest.mark.parametrize(
    ("name", "value"),
    [
        ("transformer_task", "fill-mask"),
        ("modality_config", {"text": {}, "message": {}}),
        ("tokenizer_args", {"add_eos_token": True}),
    ],
)
def test_other_settings_are_refused(folder, name, value):
    add_modules(folder)
    edit_json(folder / "sentence_bert_config.json", **{name: value})
    with pytest.raises(ValueError, match=name):
        text.Embedder(folder)


def test_a_folder_that_sentence_transformers_saved(folder):
    pytest.importorskip("sentence_transformers").SentenceTransformer(str(folder)).save(
        str(folder / "a")
    )
    assert_same(folder / "a")


def test_what_it_takes(folder):
    embedder = text.Embedder(folder)
    assert embedder.encode([]).shape == (0, embedder.dimension) == (0, 32)
    assert_exact(embedder.encode("A cat."), embedder.encode(iter(TEXTS[:1]))[0])
    with pytest.raises(TypeError, match="text 1 must be a string"):
        embedder.encode(["a", None])
    with pytest.raises(ValueError, match="batch_size"):
        embedder.encode(TEXTS, batch_size=0)


def test_a_checkpoint_with_a_head_embeds_alike(folder):
    add_modules(folder, "Normalize", pooling_mode="max")
    models.from_pretrained(folder, head="classes").save(folder / "saved")
    assert_exact(text.Embedder(folder / "saved").encode(TEXTS), text.Embedder(folder).encode(TEXTS))


def test_no_product_has_a_row_of_padding(folder):
    class Counting(type(nativenn.get_backend("numpy"))):
        def _linear(self, out, x, *others):
            rows.append(len(x))
            super()._linear(out, x, *others)

    rows = []
    text.Embedder(folder, backend=Counting()).encode(["abc", "abcde", "abcdefgh"])
    assert set(rows) == {4 + 6 + 9}


def test_threads_share_an_embedder_and_its_few_plans(folder, rng, monkeypatch):
    embedder, deliver, plans = text.Embedder(folder, weights="int8"), Outputs.deliver, []
    monkeypatch.setattr(Outputs, "deliver", lambda tree: plans.append(1) or deliver(tree))
    jobs = [["a b" * n for n in rng.integers(1, 30, rng.integers(1, 9))] for _ in range(40)]
    wanted = list(map(embedder.encode, jobs))
    assert len(plans) <= 5
    with ThreadPoolExecutor(4) as pool:
        for found, each in zip(pool.map(embedder.encode, jobs), wanted, strict=True):
            assert_exact(found, each)
