"""The Hub's real client, against a pretend Hub on loopback."""

import json
import os
import shutil
import subprocess
import sys
import time
from concurrent.futures import ThreadPoolExecutor
from email.utils import formatdate
from types import SimpleNamespace

import pytest
from huggingface_hub import constants, scan_cache_dir, snapshot_download

from engine.checkpoint.files import Checkpoint, parse_adapters
from engine.checkpoint.hub import retries
from engine.checkpoint.hub.snapshot import resolve
from engine.config import EngineConfig
from engine.errors import SetupError
from tests.support.agreement import assert_batch_agrees
from tests.support.batches import write_files
from tests.support.chats import CHATS
from tests.support.checkpoints import load, rewritten, tensors_of
from tests.support.http import wait_for
from tests.support.hub import as_a_new_process, using_a_mock_hub

REPO = "someone/model"


@pytest.fixture
def hub(monkeypatch, tmp_path):
    with using_a_mock_hub(monkeypatch, tmp_path / "home") as hub:
        yield hub


@pytest.fixture
def pauses(monkeypatch):
    """The pauses between attempts, which move a pretend clock and take no time."""
    taken = []
    clock = SimpleNamespace(sleep=taken.append, monotonic=lambda: time.monotonic() + sum(taken), time=time.time)
    monkeypatch.setattr(retries, "time", clock)
    return taken


@pytest.fixture
def version(tmp_path):
    """A folder with a config and 3 MB of weights, which are told apart by their text."""
    return lambda text: write_files(
        tmp_path / text, {"config.json": json.dumps({"v": text}).encode(), "model.safetensors": text.encode() * 2**20}
    )


def with_metadata(name=REPO, **options):
    """Downloads all but the weights as `hf download` would, which is quicker than starting our own download."""
    return snapshot_download(name, ignore_patterns=["*.safetensors"], **options)


def unfinished(tmp_path):
    return list(tmp_path.rglob("*.incomplete"))


def test_a_model_is_downloaded_once_and_then_needs_no_hub(hub, tiny, reference, tmp_path):
    extras = dict.fromkeys(["trainer_state.json", "onnx/config.json", "pytorch_model.bin"], b"{}")
    commit = hub.push(REPO, write_files(shutil.copytree(tiny, tmp_path / "model"), extras), "v2")
    config = EngineConfig(REPO, "v2").pinned()
    config.read_spec()
    assert config.revision == commit
    assert not [request for request in hub.requests if request.endswith(".safetensors")]
    config.checkpoint.weight_files()
    assert {request.rpartition("/")[2] for request in hub.requests if "/resolve/" in request} == set(os.listdir(tiny))
    assert not scan_cache_dir(constants.HF_HUB_CACHE).warnings

    as_a_new_process(hub)
    assert_batch_agrees(load(REPO, revision=commit), [CHATS["text"]], reference)
    assert hub.requests == []


def test_a_branch_that_moves_changes_nothing_that_is_pinned(hub, version, tmp_path):
    old, adapter = hub.push(REPO, version("old")), hub.push("someone/lora", tmp_path / "old")
    tagged = hub.push("someone/lora", tmp_path / "old", "refs/pr/1")
    given = ("someone/lora", "b = someone/lora@refs/pr/1", f"c={tmp_path}")
    config, unpinned = EngineConfig(REPO, lora_adapters=given).pinned(), Checkpoint(REPO)
    with_metadata()
    unpinned.metadata_folder()
    new = hub.push(REPO, version("new"))
    hub.push("someone/lora", tmp_path / "new")

    assert unpinned.weight_files()[0].read_bytes()[:3] == b"old"
    as_a_new_process(hub)
    assert (config.model_id, config.revision, config.pinned()) == (REPO, old, config)
    assert config.checkpoint.weight_files()[0].read_bytes()[:3] == b"old"
    assert parse_adapters(config.lora_adapters) == {
        "someone/lora": Checkpoint("someone/lora", adapter),
        "b": Checkpoint("someone/lora", tagged),
        "c": Checkpoint(str(tmp_path)),
    }
    assert hub.requests == []
    assert Checkpoint(REPO).pinned().revision == new


@pytest.mark.parametrize(
    ("name", "revision", "sentence"),
    [
        (REPO, None, "is gated: accept its terms on its Hub page, and set HF_TOKEN."),
        (
            "someone/typo",
            None,
            "is not a folder, nor on the Hub: check the spelling, or set HF_TOKEN if it is private.",
        ),
        (REPO, "v2", "has no revision v2 on the Hub."),
        (REPO, "a" * 40, f"has no revision {'a' * 40} on the Hub."),
        ("some/one/../model", None, "is not a folder, nor a Hub id, which has the form OWNER/NAME."),
    ],
)
def test_each_refusal_is_one_sentence_and_comes_at_once(hub, pauses, version, name, revision, sentence):
    hub.push(REPO, version("old"))
    hub.gated.add(REPO)
    with pytest.raises(SetupError) as raised:
        load(name, revision=revision)
    assert (str(raised.value), pauses) == (f"{name} {sentence}", [])


def test_a_revision_cannot_name_a_file_outside_the_cache(hub):
    with pytest.raises(SetupError, match="is not the name of a branch"):
        Checkpoint(REPO, "../../token").pinned()


def test_a_busy_hub_is_asked_ever_less_often_for_ten_minutes(hub, pauses, version):
    commit = hub.push(REPO, version("old"))
    hub.failure_rate = 1
    with pytest.raises(SetupError, match=r"failed for 60\d s: it answered (429|50\d)\.$"):
        Checkpoint(REPO).pinned()
    assert pauses[0] <= 1
    assert 30 <= max(pauses) <= 60
    assert len(hub.requests) == len(pauses) + 1 < 30

    hub.failure_rate, hub.failures = 0, 8
    assert Checkpoint(REPO).pinned().revision == commit


def test_the_hub_is_given_the_time_that_it_asks_for(hub, pauses, version):
    hub.push(REPO, version("old"))
    hub.failures, hub.retry_after = 2, 200
    Checkpoint(REPO).pinned()
    assert pauses == [200, 200]
    hub.failures = 1
    with pytest.raises(SetupError, match="asked for a wait of 200 s"):
        resolve(REPO, None, patience=30)
    assert len(pauses) == 2


def test_the_ways_of_asking_for_a_wait():
    def seconds(name, text):
        return retries.asked_to_wait(SimpleNamespace(headers={name: text}))

    assert seconds("RateLimit", '"api";r=0;t=55') == 55
    assert seconds("RateLimit", '"api";r=9;t=55') == seconds("Retry-After", "soon") == 0
    assert 80 < seconds("Retry-After", formatdate(time.time() + 100, usegmt=True)) <= 100


@pytest.mark.parametrize(
    ("variables", "seconds"),
    [({}, "[45]"), ({"KUBERNETES_SERVICE_HOST": "127.0.0.1"}, r"60\d"), ({retries.VARIABLE: "90"}, r"9\d")],
)
def test_no_network_is_waited_for_only_where_one_is_expected(hub, pauses, monkeypatch, variables, seconds):
    hub.close()
    for name, value in variables.items():
        monkeypatch.setenv(name, value)
    with pytest.raises(SetupError, match=f"failed for {seconds} s: .*Connection refused"):
        Checkpoint(REPO).pinned()


def test_offline_mode_names_itself_and_what_is_missing(hub, version, monkeypatch):
    hub.push(REPO, version("old"))
    with_metadata()
    as_a_new_process(hub)
    monkeypatch.setattr(constants, "HF_HUB_OFFLINE", True)
    with pytest.raises(SetupError, match="HF_HUB_OFFLINE forbids a download"):
        Checkpoint("someone/other").pinned()
    with pytest.raises(SetupError, match=r"HF_HUB_OFFLINE forbids a download\. The cache lacks model\.safetensors\."):
        Checkpoint(REPO).weight_files()
    assert hub.requests == []


@pytest.mark.parametrize(("fault", "listed"), [("closed", True), ("busy", False), ("hanging", True)])
def test_a_cached_model_starts_soon_without_the_hub(hub, pauses, tiny, tmp_path, monkeypatch, fault, listed):
    """Another program has filled the cache, with or without a list of the files, and left out some that go unread."""
    superseded = dict.fromkeys(["vocab.json", "merges.txt", "pytorch_model.bin.index.json"], b"{}")
    commit = hub.push(REPO, write_files(shutil.copytree(tiny, tmp_path / "model"), superseded))
    snapshot_download(REPO, ignore_patterns=list(superseded))
    if not listed:
        (tmp_path / "home").rename(tmp_path / "moved")  # or the Hub's client would remember the list
        monkeypatch.setattr(constants, "HF_HUB_CACHE", str(tmp_path / "moved/hub"))
        shutil.rmtree(tmp_path / "moved/hub/models--someone--model/trees")
    monkeypatch.setattr(constants, "HF_HUB_ETAG_TIMEOUT", 0.02)
    monkeypatch.setenv("KUBERNETES_SERVICE_HOST", "127.0.0.1")
    hub.failure_rate, hub.hang_rate = fault == "busy", fault == "hanging"
    if fault == "closed":
        hub.close()
    config = EngineConfig(REPO).pinned()
    assert config.revision == commit
    assert config.read_spec() == EngineConfig(str(tiny)).read_spec()
    assert len(config.checkpoint.weight_files()) == 2
    assert 0 < sum(pauses) < 10


def test_the_cache_does_not_stand_in_for_a_deleted_branch_or_for_a_reload(hub, pauses, version):
    hub.push(REPO, version("one"))
    snapshot_download(REPO)
    hub.failure_rate = 1
    with pytest.raises(SetupError, match="it answered"):
        resolve(REPO, "main", patience=60, or_cached=False)
    hub.failure_rate = 0
    hub.move(REPO, "main", "gone")
    with pytest.raises(SetupError, match="has no revision main"):
        Checkpoint(REPO).pinned()


def test_without_the_hub_a_whole_commit_is_preferred_to_a_newer_part_of_one(hub, pauses, version):
    old = hub.push(REPO, version("old"))
    snapshot_download(REPO)
    new = hub.push(REPO, version("new"))
    with_metadata(revision=Checkpoint(REPO).pinned().revision)
    hub.failure_rate = 1
    assert Checkpoint(REPO).pinned().revision == old
    hub.failure_rate = 0
    snapshot_download(REPO, revision=new)
    hub.failure_rate = 1
    assert Checkpoint(REPO).pinned().revision == new


@pytest.mark.parametrize("name", ["video_preprocessor_config.json", "processor_config.json"])
def test_a_missing_file_that_would_be_read_is_named(hub, tiny, tmp_path, monkeypatch, name):
    hub.push(REPO, write_files(shutil.copytree(tiny, tmp_path / "model"), {name: b"{}"}))
    snapshot_download(REPO, ignore_patterns=[name])
    monkeypatch.setattr(constants, "HF_HUB_OFFLINE", True)
    with pytest.raises(SetupError, match=f"The cache lacks {name}"):
        load(REPO)


def test_a_head_in_one_file_on_the_hub_is_found_from_its_header(hub, pauses, tiny, tmp_path):
    tensors = tensors_of(tiny)
    stored = rewritten(tiny, tmp_path / "model", tensors | {"lm_head.weight": -tensors["model.embed_tokens.weight"]})
    assert json.loads((stored / "config.json").read_text())["tie_word_embeddings"]
    config = EngineConfig(REPO, hub.push(REPO, stored))
    with_metadata()
    hub.failures = 3  # a busy Hub must not make this process see another model
    assert not config.read_spec().text.tied_embeddings
    as_a_new_process(hub)
    assert not config.read_spec().text.tied_embeddings
    assert hub.requests == []


@pytest.mark.parametrize("fault", ["busy", "stalls", "xet"])
def test_a_download_that_fails_or_stalls_is_tried_again(hub, pauses, version, tmp_path, monkeypatch, fault):
    checkpoint = Checkpoint(REPO, hub.push(REPO, version("old")))
    with_metadata()
    if fault == "busy":
        hub.failures, hub.failure_statuses = 1, (507,)  # one that the Hub's client does not try again by itself
    else:
        monkeypatch.setattr(constants, "HF_HUB_DOWNLOAD_TIMEOUT", 0.3)
        monkeypatch.setenv("HF_HUB_DISABLE_XET", "0")
        setattr(hub, fault, 1)
    assert checkpoint.weight_files()[0].read_bytes() == b"old" * 2**20
    assert pauses
    assert any("/xet/" in request for request in hub.requests) == (fault == "xet")
    assert not unfinished(tmp_path)


def test_several_pods_share_one_download_and_clear_what_killed_ones_left(hub, pauses, version, tmp_path, monkeypatch):
    checkpoint = Checkpoint(REPO, hub.push(REPO, version("old")))
    with_metadata()
    hub.stalls = 1
    program = f"from engine.checkpoint.files import Checkpoint; {checkpoint!r}.weight_files()"
    with subprocess.Popen([sys.executable, "-c", program]) as pod:
        try:
            wait_for(lambda: unfinished(tmp_path), every=0.02)
            [half] = unfinished(tmp_path)
        finally:
            pod.kill()
    wait_for(lambda: not unfinished(tmp_path), every=0.02)  # its child has cleaned up

    blob = half.name.partition(".")[0]
    recent, old, running = (half.with_name(f"{name}.1.incomplete") for name in (blob, "old", "running"))
    for path in (recent, old, running):
        path.write_bytes(b"x")
    os.utime(old, (0, 0))
    hub.requests.clear()
    hub.seconds_per_download = 1
    with ThreadPoolExecutor(2) as pods:
        found = list(pods.map(Checkpoint.weight_files, [checkpoint] * 2))
    assert [files[0].read_bytes() == b"old" * 2**20 for files in found] == [True, True]
    assert sum(request.startswith("GET") and request.endswith(".safetensors") for request in hub.requests) == 1
    assert (unfinished(tmp_path), pauses) == ([running], [])
