import pytest

from nativenn.onnx._interpreter import Program


@pytest.fixture
def traces(monkeypatch):
    """Gets an entry whenever an imported graph is traced."""
    made, trace = [], Program.trace
    monkeypatch.setattr(Program, "trace", lambda *given: made.append(1) or trace(*given))
    return made
