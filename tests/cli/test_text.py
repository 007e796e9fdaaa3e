"""``nativenn generate`` and ``nativenn embed``, and the other commands on a model's folder."""

import io
import sys

import numpy as np
import pytest

from nativenn import text
from nativenn.cli._terminal import printable
from tests.bounds import assert_exact
from tests.text.folders import add_tokenizer, tiny


@pytest.fixture(autouse=True)
def model(folder, capsys):
    pytest.importorskip("jinja2")
    tiny(folder / "lm", "llama", "ForCausalLM")
    add_tokenizer(folder / "lm")
    capsys.readouterr()


@pytest.fixture
def asked(monkeypatch):
    """Note each prompt, and answer with what a terminal would obey."""
    prompts = []

    def stream(self, prompt, **options):
        prompts.append(prompt)
        yield "a\n\x1b[2J"
        if "stop" in str(prompt[-1]):
            raise KeyboardInterrupt

    monkeypatch.setattr(text.Generator, "stream", stream)
    return prompts


def test_generate_from_a_folder_and_from_its_checkpoint(cli):
    options = {"temperature": 2, "top_k": 5, "seed": 4, "max_tokens": 9}
    wanted = text.Generator("lm", weights="int8").generate("Hi", **options)
    given = " ".join(f"--{name.replace('_', '-')} {value}" for name, value in options.items())
    assert cli("convert lm small.safetensors --weights int8").status == 0
    for model in "lm --weights int8 Hi", "small.safetensors Hi":
        done = cli(f"generate {model} --raw {given}")
        assert (done.status, done.out) == (0, printable(wanted) + "\n")


def test_a_prompt_from_a_pipe(cli, asked, monkeypatch):
    monkeypatch.setattr(sys, "stdin", io.StringIO("one\ntwo"))
    assert cli("generate lm --system Hush").out == "a\n\\x1b[2J\n"
    assert [message["content"] for message in asked[0]] == ["Hush", "one\ntwo"]
    assert cli("generate lm stop").status == 130
    assert "--system needs" in cli("generate lm a --raw --system b").err


def test_a_chat_remembers_and_survives_ctrl_c(cli, asked, monkeypatch):
    monkeypatch.setattr(sys, "stdin", io.StringIO("stop\n\nmore\n"))
    monkeypatch.setattr(sys.stdin, "isatty", lambda: True)
    assert cli("generate lm").status == 0
    assert [message["content"] for message in asked[-1]] == ["stop", "a\n\x1b[2J", "more"]


@pytest.mark.parametrize(
    ("encoding", "newline"), [("utf-8", "\n"), ("utf-8-sig", "\r"), ("utf-16", "\r\n")]
)
def test_embed_writes_a_row_for_each_line(cli, folder, encoding, newline):
    lines = ["Grüße", "", "a\u2028b\fc"]
    (folder / "in.txt").write_text("\n".join(lines) + "\n", encoding, newline=newline)
    assert cli("embed lm in.txt").out == "wrote in.npy, of shape (3, 32)\n"
    assert_exact(np.load("in.npy"), text.Embedder("lm").encode(lines))


def test_embed_destroys_no_input(cli, folder):
    (folder / "in.txt").write_text("a")
    for target in "in.txt", "lm/model.safetensors", "lm/config.json":
        assert "would overwrite" in cli(f"embed lm in.txt --output {target}").err
    assert "would overwrite" in cli("convert lm lm/model.safetensors").err
    assert cli("embed lm in.txt --output lm/in.npy").status == 0
    (folder / "in.txt").write_text("é", "cp1252")
    assert "not text in UTF-8" in cli("embed lm in.txt").err


def test_a_folder_passes_the_checker(cli):
    done = cli("check native --model lm")
    assert (done.status, "attention" in done.out) == (0, True)
