"""Models by name, from a small server that stands in for the hub."""

import hashlib
import threading
from http.server import BaseHTTPRequestHandler, HTTPServer
from types import SimpleNamespace

import pytest

from nativenn import models
from tests.text.folders import edit_json, tiny

client = pytest.importorskip("huggingface_hub")


@pytest.fixture
def hub(tmp_path, monkeypatch):
    """Serve ``folder`` as any model. A file whose name holds ``refused`` gets an error."""
    hub = SimpleNamespace(folder=tmp_path / "model", refused="?", asked=[])
    tiny(hub.folder, "gpt2", shard="40KB")

    class Handler(BaseHTTPRequestHandler):
        def do_HEAD(self):
            file = hub.folder / self.path.rpartition("/")[2]
            hub.asked.append(file.name)
            data = file.read_bytes() if file.is_file() else b""
            self.send_response(403 if hub.refused in file.name else 200 if data else 404)
            if file.suffix == ".jinja":  # The hub adds this to a 404, and a mirror does not.
                self.send_header("X-Error-Code", "EntryNotFound")
            self.send_header("X-Repo-Commit", "1a" * 20)
            self.send_header("ETag", hashlib.sha256(data).hexdigest())
            self.send_header("Content-Length", str(len(data)))
            self.end_headers()
            return data

        def do_GET(self):
            self.wfile.write(self.do_HEAD())

    with HTTPServer(("127.0.0.1", 0), Handler) as server:
        address = f"http://127.0.0.1:{server.server_port}"
        template = address + "/{repo_id}/resolve/{revision}/{filename}"
        monkeypatch.setattr(client.constants, "ENDPOINT", address)
        monkeypatch.setattr(client.constants, "HUGGINGFACE_CO_URL_TEMPLATE", template)
        monkeypatch.setattr(client.constants, "HF_HUB_CACHE", str(tmp_path / "cache"))
        monkeypatch.setattr(client.constants, "HF_HUB_OFFLINE", False)
        threading.Thread(target=server.serve_forever, args=(0.01,)).start()
        yield hub
        server.shutdown()


def test_a_cached_model_opens_after_one_failed_request(hub):
    wanted = models.from_pretrained("someone/tiny").state_dict()
    hub.refused, hub.asked = "", []
    found = models.from_pretrained("someone/tiny").state_dict()
    assert hub.asked == ["config.json"]
    assert all((found[name] == wanted[name]).all() for name in wanted)
    with pytest.raises(ValueError, match="no file or folder someone/else"):
        models.from_pretrained("someone/else")


def test_a_file_that_fails_to_come_is_not_taken_for_absent(hub):
    hub.refused = "modules.json"
    with pytest.raises(ValueError, match=r"gave no modules\.json"):
        models.from_pretrained("someone/tiny")
    hub.refused = ""
    with pytest.raises(ValueError, match="not cached, and the hub is out of reach"):
        models.from_pretrained("someone/tiny")


def test_settings_are_refused_before_any_weights_come(hub):
    edit_json(hub.folder / "config.json", activation_function="mish")
    with pytest.raises(ValueError, match="activation_function"):
        models.from_pretrained("someone/tiny")
    assert set(hub.asked) == {"config.json"}
