"""Running the program in this process, in a folder that holds a tiny data set."""

from types import SimpleNamespace

import numpy as np
import pytest

import nativenn
from nativenn.cli import main
from tests.datasets.files import arrays


@pytest.fixture
def folder(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    # At batch size 8 the last batch holds one image, which leaves a second rank with none.
    np.savez("tiny.npz", **arrays(train=25, size=(12, 12)))
    return tmp_path


@pytest.fixture
def cli(folder, capsys):
    def run(command):
        status = main(command.split())
        out, err = capsys.readouterr()
        return SimpleNamespace(status=status, out=out, err=err)

    threads = nativenn.get_num_threads()
    yield run
    nativenn.set_num_threads(threads)
