"""The manual's Python blocks run, and its links lead somewhere."""

import ast
import re
import subprocess
import sys
import textwrap
from importlib.util import find_spec
from pathlib import Path
from urllib.parse import unquote

import pytest

ROOT = Path(__file__).parents[1]
PAGES = [ROOT / "README.md", *sorted((ROOT / "docs").rglob("*.md"))]
# Only these may be absent. Any other import that fails is a mistake in the page.
OPTIONAL = {
    "huggingface_hub",
    "matplotlib",
    "mpi4py",
    "onnx",
    "onnxruntime",
    "pandas",
    "sklearn",
    "tokenizers",
    "torch",
}
NEEDS = {"text": "tokenizers"}
FENCE = re.compile(r"^ *```(?P<language>\w*).*\n(?P<code>(?:.*\n)*?) *```", re.MULTILINE)
LINK = re.compile(r"\]\(([^)\s]+)[^)]*\)")


def read(page):
    return page.read_text(encoding="utf-8")


def script_of(text):
    """Join a page's Python blocks, keeping the page's line numbers for tracebacks."""
    script = ""
    for block in FENCE.finditer(text):
        if block["language"] == "python":
            script += "\n" * (text.count("\n", 0, block.start("code")) - script.count("\n"))
            script += textwrap.dedent(block["code"])
    return script


def imports_of(script):
    for node in ast.walk(ast.parse(script)):
        if isinstance(node, ast.Import):
            yield from (alias.name.partition(".")[0] for alias in node.names)
        elif isinstance(node, ast.ImportFrom):
            yield (node.module or "").partition(".")[0]
            if node.module == "nativenn":  # whose `onnx` and `sklearn` need their namesakes
                yield from (NEEDS.get(alias.name, alias.name) for alias in node.names)


def anchors_of(page):
    headings = re.findall(r"^#+ +(.*)", FENCE.sub("", read(page)), re.MULTILINE)
    return {re.sub(r"[^\w -]", "", heading.lower()).replace(" ", "-") for heading in headings}


def broken_links(page):
    prose = re.sub(r"`[^`\n]*`", "", FENCE.sub("", read(page)))
    for link in LINK.findall(prose):
        if re.match(r"\w+:", link):
            continue
        path, _, anchor = unquote(link).partition("#")
        target = page.parent / path if path else page
        if not target.exists() or (
            anchor and target.suffix == ".md" and anchor not in anchors_of(target)
        ):
            yield link


def name_of(page):
    return page.relative_to(ROOT).as_posix()


def pages_with_code():
    for page in PAGES:
        if script := script_of(read(page)):
            downloads = {"huggingface_hub", "tokenizers"} & set(imports_of(script))
            yield pytest.param(page, marks=pytest.mark.slow if downloads else ())


@pytest.mark.parametrize("page", list(pages_with_code()), ids=name_of)
def test_python_blocks_run(page, tmp_path):
    script = script_of(read(page))
    if absent := [name for name in OPTIONAL & set(imports_of(script)) if not find_spec(name)]:
        pytest.skip(f"needs {', '.join(absent)}")
    (tmp_path / "page.py").write_text(script, encoding="utf-8")
    done = subprocess.run([sys.executable, "page.py"], cwd=tmp_path, capture_output=True, text=True)
    assert done.returncode == 0, f"line numbers are those of {name_of(page)}:\n{done.stderr}"


@pytest.mark.parametrize("page", PAGES, ids=name_of)
def test_links_lead_somewhere(page):
    assert list(broken_links(page)) == []


def test_every_python_block_is_found_and_no_other():
    text = "# Title\n```python\na = 1\n```\n```text\nno\n```\n- item\n  ```python\n  b = 2\n  ```\n"
    assert script_of(text) == "\n\na = 1\n" + "\n" * 6 + "b = 2\n"


def test_broken_links_are_found(tmp_path):
    page = tmp_path / "page.md"
    page.write_text("## A `b`, c\n[x](#a-b-c) [x](page.md#d) ![x](gone.png) `f[0](x)` [x](a://b)\n")
    assert list(broken_links(page)) == ["page.md#d", "gone.png"]
