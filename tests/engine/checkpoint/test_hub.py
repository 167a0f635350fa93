"""The Hub's real client, against a pretend Hub on loopback and against none."""

import json
import shutil
import threading
from functools import partial
from http.server import BaseHTTPRequestHandler, HTTPServer

import pytest
from huggingface_hub import HfApi, snapshot_download
from huggingface_hub._tree_cache import TreeCacheEntry, write_tree_cache

from engine.checkpoint import files
from engine.config import EngineConfig
from engine.errors import SetupError
from tests.support.agreement import assert_batch_agrees
from tests.support.chats import CHATS
from tests.support.checkpoints import load, rewritten, tensors_of


class Refusing(BaseHTTPRequestHandler):
    """A Hub that refuses everything except range requests for the weights."""

    def do_GET(self):
        if self.path.endswith("/model.safetensors"):
            first, last = map(int, self.headers["Range"].removeprefix("bytes=").split("-"))
            start = self.server.weights.read_bytes()[first : last + 1]
            self.send_response(206)
            self.send_header("Content-Length", str(len(start)))
            self.end_headers()
            self.wfile.write(start)
            return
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
        api = HfApi(options["endpoint"], token=False)
        monkeypatch.setattr(files, "parse_safetensors_file_metadata", api.parse_safetensors_file_metadata)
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


def cached(source, cache, name, absent=()):
    """Puts a model in the Hub's cache, with a listing of its repository in which some files were never fetched."""
    repository, commit = cache / f"models--someone--{name}", "a" * 40
    shutil.copytree(source, repository / "snapshots" / commit)
    (repository / "refs").mkdir()
    (repository / "refs/main").write_text(commit)
    listed = [*(path.name for path in source.iterdir()), *absent]
    write_tree_cache(str(repository), commit, dict.fromkeys(listed, TreeCacheEntry(size=1, blob_id="b" * 40)))
    return f"someone/{name}"


@pytest.fixture
def offline(hub):
    hub.shutdown()
    hub.server_close()


@pytest.mark.parametrize(
    ("name", "absent"),
    [
        ("whole", []),
        ("unrelated", ["trainer_state.json", "onnx/config.json", "examples/other.jinja"]),
        ("superseded", ["vocab.json", "merges.txt", "added_tokens.json", "pytorch_model.bin.index.json"]),
    ],
)
def test_a_cached_model_starts_when_the_hub_cannot_be_reached(offline, tiny, reference, tmp_path, name, absent):
    assert_batch_agrees(load(cached(tiny, tmp_path, name, absent)), [CHATS["text"]], reference)


@pytest.mark.parametrize("name", ["video_preprocessor_config.json", "processor_config.json"])
def test_offline_a_missing_file_that_would_be_read_is_named(offline, tiny, tmp_path, name):
    with pytest.raises(SetupError, match=f"missing \\({name}"):
        load(cached(tiny, tmp_path, name, [name, "vocab.json"]))


def test_a_head_in_one_file_on_the_hub_is_found_from_its_header(hub, tiny, tmp_path, monkeypatch):
    tensors = tensors_of(tiny)
    stored = rewritten(tiny, tmp_path / "model", tensors | {"lm_head.weight": -tensors["model.embed_tokens.weight"]})
    hub.weights = (stored / "model.safetensors").rename(tmp_path / "on the hub")
    monkeypatch.setattr(files, "snapshot_download", lambda *args, **options: str(stored))
    assert json.loads((stored / "config.json").read_text())["tie_word_embeddings"]
    assert not EngineConfig("someone/single").read_spec().text.tied_embeddings
