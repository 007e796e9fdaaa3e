"""What a release left behind is never written again: a test that it fails has found a break."""

import hashlib
from pathlib import Path

import pytest

TESTS = Path(__file__).parents[1]
FROZEN = {
    "nn/version1.safetensors": "db611dbb258cd527",
    "release/interface.txt": "4895d5460f57f7d0",
    "release/recorded/custom.safetensors": "56350b1938cde64e",
    "release/recorded/images.safetensors": "646cfd8fd191d1a8",
    "release/recorded/lines.safetensors": "4a1dccdc69126e7a",
    "release/recorded/results.safetensors": "965b8efa59609020",
    "release/recorded/volumes.safetensors": "1c78ac681fc298b4",
}


@pytest.mark.parametrize("name", FROZEN)
def test_file_is_as_it_was_released(name):
    assert hashlib.sha256((TESTS / name).read_bytes()).hexdigest().startswith(FROZEN[name])
