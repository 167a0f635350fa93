"""Loading and unloading adapters through the API, with two ingresses that share only the store."""

import json
import os
import shutil
import threading
import time
from concurrent.futures import ThreadPoolExecutor
from contextlib import ExitStack
from pathlib import Path
from types import SimpleNamespace

import httpx
import pytest

from deployments.ingress.adapters import registry, runtime
from deployments.ingress.adapters.registry import Registry, prepare_store
from deployments.settings import Settings
from deployments.settings.sources import read_launch
from engine.errors import SetupError
from tests.support import retrieval
from tests.support.adapters import KEY, AdapterClient, merged, write_adapter
from tests.support.api import local_api
from tests.support.chats import CHATS
from tests.support.checkpoints import load
from tests.support.http import wait_for
from tests.support.hub import using_a_mock_hub

ON = {"allow_runtime_lora_updating": True, "api_key": KEY, "model_id": "org/base"}


@pytest.fixture(scope="module")
def served(make_engine, tiny, tmp_path_factory):
    root = tmp_path_factory.mktemp("adapters")
    write_adapter(tiny, root / "allowed" / "all", target_modules="all-linear")
    write_adapter(tiny, root / "allowed" / "some", target_modules=["v_proj", "qkv"])
    shutil.copytree(root / "allowed" / "some", root / "allowed-not")
    settings = ON | {"allowed_lora_path": str(root / "allowed"), "lora_store": str(root / "store")}
    settings["lora_store"] = store = prepare_store(Settings(**settings)).lora_store
    with ExitStack() as stack:
        engines = (make_engine(allow_runtime_lora_updating=True, max_loras=1) for _ in range(2))
        apis = [stack.enter_context(local_api(engine, **settings)) for engine in engines]
        references = {name: merged(tiny, root / "allowed" / name) for name in ("all", "some")}
        yield SimpleNamespace(root=root, apis=apis, expected=references, registry=Registry(store))


@pytest.fixture
def clients(served):
    with AdapterClient(served.apis[0].url) as first, AdapterClient(served.apis[1].url) as second:
        yield first, second
    with served.registry.editing() as adapters:
        adapters.clear()
    for api in served.apis:
        api.assert_nothing_is_held()


def assert_refused(reply, status, message):
    assert (reply.status_code, message in reply.json()["error"]["message"]) == (status, True), reply.text


def test_every_ingress_follows_each_change_at_once(served, clients, reference):
    first, second = clients
    assert_refused(second.ask("mine"), 404, "no model 'mine'")  # even while none is loaded
    assert first.load("mine", served.root / "allowed/all").text == "Success: LoRA adapter 'mine' added successfully."
    second.assert_agrees("mine", CHATS["one image"], served.expected["all"])
    cards = [(card["id"], card.get("parent")) for card in second.get("/v1/models").json()["data"]]
    assert cards == [("org/base", None), ("mine", "org/base")]
    for name in ("org/base", "tgi", None):
        second.assert_agrees(name, CHATS["text"], reference)

    assert_refused(second.load("mine", "some"), 400, "has already been loaded")
    first.load("mine", "some", load_inplace=True).raise_for_status()
    reply = second.assert_agrees("mine", CHATS["one image"], served.expected["some"])
    assert (reply["model"], reply["usage"]["prompt_tokens_details"]["cached_tokens"]) == ("mine", 0)

    assert first.unload("mine").text == "Success: LoRA adapter 'mine' removed successfully."
    assert_refused(second.ask("mine"), 404, "no model 'mine'")
    assert_refused(second.unload("mine"), 404, "cannot be found")
    assert second.get("/v1/models/mine").status_code == 404


def test_every_route_takes_the_name_and_refuses_another(served, clients):
    client, chat = clients[0], {"messages": [{"role": "user", "content": "Hi"}], "max_tokens": 1}
    client.load("mine", "some").raise_for_status()
    for name, status in (("mine", 200), ("nine", 404)):
        bodies = {
            "/v1/messages/count_tokens": chat | {"model": name},
            "/v1/messages": chat | {"model": name},
            "/v1/chat/completions": chat | {"adapter_id": name},
            "/v1/completions": {"model": name, "prompt": ["a", "b"], "max_tokens": 1},
            "/v1/responses": {"model": name, "input": "Hi", "max_output_tokens": 16},
            "/generate": {"inputs": "Hi", "parameters": {"adapter_id": name, "max_new_tokens": 1}},
        }
        sent = len(requests := served.apis[0].service.model.requests)
        assert {path: client.post(path, json=body).status_code for path, body in bodies.items()} == dict.fromkeys(
            bodies, status
        )
        assert [request.stored_adapter.name for request in requests[sent:]] == ["mine"] * 6 * (status == 200)
    assert_refused(client.ask("other", adapter_id="mine"), 400, "two different adapters")


def test_a_retrieval_model_takes_them_too(standin, tmp_path):
    settings = ON | {"allowed_lora_path": str(tmp_path), "lora_store": str(tmp_path)}
    settings["lora_store"] = prepare_store(Settings(**settings)).lora_store
    write_adapter(base := standin("qwen3_vl"), tmp_path / "all", target_modules="all-linear")
    engine = load(retrieval.write_embedder(base, tmp_path / "model"), task="embed", allow_runtime_lora_updating=True)
    with local_api(engine, **settings) as api, AdapterClient(api.url) as client:
        client.load("mine", "all").raise_for_status()
        reply = client.post("/v1/embeddings", json={"model": "mine", "input": "Words"}).json()
    assert reply["model"] == "mine"
    expected = retrieval.embedding(merged(base, tmp_path / "all"), ["Words"])
    assert reply["data"][0]["embedding"] == pytest.approx(expected.tolist(), abs=1e-4)


def test_it_is_off_unless_enabled_and_needs_the_key(api, served):
    body = {"lora_name": "a", "lora_path": "some"}
    for path in ("/v1/load_lora_adapter", "/v1/unload_lora_adapter"):
        assert_refused(httpx.post(api.url + path, json=body), 404, "--allow-runtime-lora-updating")
        assert httpx.post(served.apis[0].url + path, json=body).status_code == 401
    settings = read_launch({"max_loras": "3"}, {"VLLM_ALLOW_RUNTIME_LORA_UPDATING": "True"}, {"max-lora-rank": 8})[0]
    assert (settings.allow_runtime_lora_updating, settings.max_loras, settings.max_lora_rank) == (True, 3, 8)
    with pytest.raises(SetupError, match="needs a key"):
        prepare_store(settings)
    assert "--max-loras has no effect without" in read_launch({"max_loras": "3"}, {}, {}).notices[0]


def test_only_the_allowed_folder_is_read(served, clients, monkeypatch, tmp_path):
    client, allowed, outside = clients[0], served.root / "allowed", served.root / "allowed-not"
    (allowed / "link").symlink_to(outside)
    for place in (outside, allowed / "../allowed-not", "../allowed-not", allowed / "link", "link", outside / "none"):
        assert_refused(client.load("a", place), 400, "is not a folder under --allowed-lora-path")
    assert_refused(client.load("a", allowed / "none"), 404, "There is no folder")
    assert_refused(client.load("a", "all\0"), 400, "printable")

    weights = shutil.copytree(outside, allowed / "odd") / "adapter_model.safetensors"
    for make in (lambda: weights.symlink_to(outside / weights.name), lambda: os.mkfifo(weights)):
        weights.unlink()
        make()
        assert_refused(client.load("a", "odd"), 400, "has no adapter_model.safetensors")
    with using_a_mock_hub(monkeypatch, tmp_path):
        monkeypatch.chdir(served.root.parent)
        assert_refused(client.load("a", f"{served.root.name}/allowed-not"), 400, "nor on the Hub")
    (allowed / "inner").symlink_to("some")
    client.load("a", "inner").raise_for_status()


def test_names_and_their_number_are_limited(clients, monkeypatch):
    client = clients[0]
    for name in ("org/base", "tgi", ""):
        assert_refused(client.load(name, "some"), 400, "stands for the base model")
    for name in ("a\nb", " a", "a" * 257, "\ud800"):
        assert (
            client.post(
                "/v1/load_lora_adapter", content=json.dumps({"lora_name": name, "lora_path": "some"})
            ).status_code
            == 400
        )
    monkeypatch.setattr(runtime, "MAX_ADAPTERS", 3)
    with ThreadPoolExecutor(8) as pool:  # at once, through both ingresses
        replies = list(pool.map(lambda i: clients[i % 2].load(str(i // 2), "some").status_code, range(8)))
    assert sorted(replies) == [200] * 3 + [400] * 5
    assert len(client.get("/v1/models").json()["data"]) == 4


def test_a_branch_on_the_hub_is_looked_up_at_each_load(served, clients, monkeypatch, tmp_path):
    with using_a_mock_hub(monkeypatch, tmp_path) as hub:
        for name in ("all", "some"):
            commit = hub.push("someone/lora", served.root / "allowed" / name)
            clients[0].load("a", "someone/lora", load_inplace=True).raise_for_status()
            assert clients[1].get("/v1/models/a").json()["root"] == f"someone/lora@{commit}"
        clients[1].assert_agrees("a", CHATS["text"], served.expected["some"])
        for place, message in (("someone/lora@v9", "no revision v9"), ("someone/" + "x" * 99, "nor a Hub id")):
            assert_refused(clients[0].load("b", place), 400, message)
        hub.failure_rate, hub.retry_after = 1, 600
        assert_refused(clients[0].load("b", "someone/other"), 503, "Hugging Face Hub failed")


def test_a_slow_read_stalls_no_one_and_its_request_outlives_an_unload(served, clients, reference, monkeypatch):
    client, api, reading, go_on = clients[0], served.apis[0], threading.Event(), threading.Event()
    read = api.engine.ranks.read_adapter
    monkeypatch.setattr(api.engine.ranks, "read_adapter", lambda load: (reading.set(), go_on.wait(60), read(load)))
    client.load("a", "all").raise_for_status()
    copy = Path(served.registry.read()["a"].folder)

    def tidy_much_later():
        for path in (copy, *copy.iterdir()):
            os.utime(path, (0, time.time() - 2 * registry.KEPT_SECONDS))
        api.service.adapters.tidy(list(api.service.adapters.in_use))

    tidy_much_later()  # it has a name
    with ThreadPoolExecutor(1) as pool:
        waiting = pool.submit(client.assert_agrees, "a", CHATS["text"], served.expected["all"])
        try:
            assert reading.wait(60)
            client.assert_agrees(None, CHATS["text"], reference)
            clients[1].unload("a").raise_for_status()
            served.registry.sweep()  # it has just lost its name
            tidy_much_later()  # a request uses it
        finally:
            go_on.set()
        waiting.result()
    wait_for(lambda: not api.service.adapters.in_use, 10, every=0.01)
    tidy_much_later()
    assert not copy.exists()


def test_a_lost_copy_fails_only_its_own_requests(served, clients, reference):
    clients[0].load("a", "all").raise_for_status()
    shutil.rmtree(served.registry.read()["a"].folder)
    for stream in (False, True):
        assert "Every node must share --lora-store" in (reply := clients[0].ask("a", stream=stream)).text
        assert stream or reply.status_code == 500
    clients[0].assert_agrees(None, CHATS["text"], reference)


def test_an_update_keeps_the_set_unless_the_model_changes(served, clients, tmp_path):
    clients[0].load("a", "all").raise_for_status()

    def names_after(**changes):
        settings = prepare_store(Settings(**ON | {"lora_store": str(served.root / "store")} | changes))
        return list(Registry(settings.lora_store).read())

    assert names_after(num_shard=2, quantize="fp8") == ["a"]
    assert names_after(model_id="org/other") == names_after(revision="v2") == []
    for change, message in (({"max_lora_rank": 4}, "rank of 8"), ({"served_model_name": "a"}, "now has its name")):
        with pytest.raises(SetupError, match=message):
            names_after(**change)
    with pytest.raises(SetupError, match="Every node must share"):  # as on a node with a disk of its own
        runtime.RuntimeAdapters(Settings(**ON, lora_store=str(tmp_path)), served.apis[0].engine.spec)
