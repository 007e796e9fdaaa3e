"""A write that fails at any byte raises, and leaves the old file."""

import errno
import os
import resource
from contextlib import contextmanager, suppress

import numpy as np
import pytest

from nativenn import nn
from nativenn._files import replace, replacing


@contextmanager
def file_size_limit(size):
    """Python ignores SIGXFSZ, so a write past the limit fails as one to a full disk does."""
    before = resource.getrlimit(resource.RLIMIT_FSIZE)
    resource.setrlimit(resource.RLIMIT_FSIZE, (size, before[1]))
    try:
        yield
    finally:
        resource.setrlimit(resource.RLIMIT_FSIZE, before)


def small_array(path):
    with replacing(path) as file:
        np.save(file, np.arange(100))


def large_array(path):
    with replacing(path) as file:
        np.save(file, np.arange(100_001))


def archive(path):
    with replacing(path) as file:
        np.savez(file, a=np.arange(100), b=np.arange(10_000))


def careless_library(path):
    with replacing(path) as file, suppress(OSError):
        file.write(bytes(1_000_000))


def plain_bytes(path):
    replace(path, bytes(1000))


def checkpoint(path):
    nn.Model([nn.Linear(30)], 30, backend="numpy").save(path)


@pytest.mark.parametrize(
    "write", [small_array, large_array, archive, careless_library, plain_bytes, checkpoint]
)
def test_a_write_that_fails_at_any_byte(tmp_path, write):
    path = tmp_path / "file"
    write(path)
    size = path.stat().st_size
    path.write_bytes(b"old")
    for limit in (0, 1, 127, 128, 500, size // 2, size - 1):
        with pytest.raises(OSError, match="too large") as caught, file_size_limit(limit):
            write(path)
        assert (caught.value.errno, caught.value.filename) == (errno.EFBIG, str(path))
        assert (os.listdir(tmp_path), path.read_bytes()) == (["file"], b"old")
    with file_size_limit(size):
        write(path)
    assert path.stat().st_size == size


def test_an_error_about_another_file_keeps_its_name(tmp_path):
    with pytest.raises(FileNotFoundError, match="absent"), replacing(tmp_path / "file") as file:
        file.write((tmp_path / "absent").read_bytes())
    assert os.listdir(tmp_path) == []
