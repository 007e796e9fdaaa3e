"""Fixtures that run a test on every backend and in both float types, or fetch what it needs."""

import gc
import os

import numpy as np
import pytest
from hypothesis import HealthCheck, settings

import nativenn

# PyTorch reads this when it loads. Its idle threads would otherwise spin after each tiny call, on
# the cores that the other workers need.
os.environ.setdefault("OMP_WAIT_POLICY", "passive")

settings.register_profile(
    "seeded",
    derandomize=True,
    database=None,
    deadline=None,
    max_examples=40,
    suppress_health_check=list(HealthCheck),
)
settings.load_profile("seeded")


def pytest_configure(config):
    config.addinivalue_line("markers", "slow: left out of `make test`, unless SLOW=1")


@pytest.hookimpl(tryfirst=True)  # before -m selects
def pytest_collection_modifyitems(items):
    """A published model takes seconds to load, and far longer to download."""
    for item in items:
        if "download" in item.fixturenames:
            item.add_marker("slow")


def pytest_collection_finish():
    """Each full collection of garbage would otherwise walk over every test."""
    gc.freeze()


@pytest.fixture(params=["reference", "numpy", "native"])
def backend(request):
    return nativenn.get_backend(request.param)


@pytest.fixture(params=["float32", "float64"])
def dtype(request):
    return np.dtype(request.param)


@pytest.fixture
def rng():
    return np.random.default_rng(0)


@pytest.fixture(scope="session")
def torch():
    """PyTorch, as an independent oracle. Tests that ask for it are skipped where it is absent."""
    return pytest.importorskip("torch")


@pytest.fixture
def download():
    """Fetch a file of a published model. Offline, that skips the test, but fails it in CI."""
    hub = pytest.importorskip("huggingface_hub")

    def fetch(model, name):
        try:
            return hub.hf_hub_download(model, name)
        except hub.errors.LocalEntryNotFoundError:
            if os.environ.get("CI"):
                raise
            pytest.skip(f"{model} is not cached, and the hub cannot be reached")

    return fetch
