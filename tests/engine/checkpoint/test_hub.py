"""The Hub's real client, against a pretend Hub on loopback and against none."""

import shutil
import threading
from functools import partial
from http.server import BaseHTTPRequestHandler, HTTPServer

import pytest
from huggingface_hub import snapshot_download

from engine.checkpoint import files
from engine.errors import SetupError
from tests.support.agreement import assert_batch_agrees
from tests.support.chats import CHATS
from tests.support.checkpoints import load


class Refusing(BaseHTTPRequestHandler):
    def do_GET(self):
        code = self.path.split("/")[4]
        self.send_response(403 if code == "GatedRepo" else 404)
        self.send_header("X-Error-Code", code)
        self.send_header("Content-Length", "0")
        self.end_headers()

    def log_message(self, *_):
        pass


@pytest.fixture
def hub(monkeypatch, tmp_path):
    with HTTPServer(("127.0.0.1", 0), Refusing) as server:
        options = {"endpoint": f"http://127.0.0.1:{server.server_port}", "cache_dir": tmp_path, "token": False}
        monkeypatch.setattr(files, "snapshot_download", partial(snapshot_download, **options))
        monkeypatch.setenv("no_proxy", "127.0.0.1")
        threading.Thread(target=server.serve_forever, args=(0.01,), daemon=True).start()
        yield server
        server.shutdown()


@pytest.mark.parametrize(
    ("answer", "sentence"),
    [
        ("GatedRepo", "is gated: accept its terms on its Hub page, and set HF_TOKEN."),
        ("RepoNotFound", "is not a folder, nor on the Hub: check the spelling, or set HF_TOKEN if it is private."),
        ("RevisionNotFound", "has no revision v2 on the Hub."),
    ],
)
def test_each_refusal_is_one_sentence(hub, answer, sentence):
    with pytest.raises(SetupError) as raised:
        load(f"someone/{answer}", revision="v2")
    assert str(raised.value) == f"someone/{answer} {sentence}"


def test_a_cached_model_starts_when_the_hub_cannot_be_reached(hub, tiny, reference, tmp_path):
    hub.shutdown()
    hub.server_close()
    cached, commit = tmp_path / "models--someone--cached", "a" * 40
    shutil.copytree(tiny, cached / "snapshots" / commit)
    (cached / "refs").mkdir()
    (cached / "refs/main").write_text(commit)
    assert_batch_agrees(load("someone/cached"), [CHATS["text"]], reference)
