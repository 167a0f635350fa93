"""Adapters that are loaded into a running engine, against PEFT's merged models."""

import gc
import shutil
from functools import cache
from pathlib import Path

import pytest
import torch
from safetensors.torch import load_file, save_file

from engine.errors import AdapterUnreadable, RequestError, SetupError
from tests.support.adapters import merged, write_adapter
from tests.support.agreement import assert_agrees, assert_batch_agrees, assert_same, greedy, with_graphs
from tests.support.chats import CHATS
from tests.support.checkpoints import edit_json, load
from tests.support.flash_stand_ins import flash_stand_ins
from tests.support.quantized import write_quantized
from tests.support.tape import Tape, imitate_capture

CHAT = CHATS["one image"]
ON = {"allow_runtime_lora_updating": True, "max_lora_rank": 6}
WEIGHTS = "adapter_model.safetensors"


@pytest.fixture(scope="module")
def folders(tiny, tmp_path_factory):
    options = {
        "all": {"target_modules": "all-linear", "r": 4, "rank_pattern": {"down_proj": 2}, "alpha_pattern": {"qkv": 3}},
        "some": {"target_modules": ["v_proj", "proj", "mlp.2"], "r": 6, "use_rslora": True},  # the convolution too
        "text": {"target_modules": ["k_proj", "up_proj"], "r": 1},
    }
    return {name: write_adapter(tiny, tmp_path_factory.mktemp(name), **each) for name, each in options.items()}


@pytest.fixture(scope="module")
def expected(tiny, reference, folders):
    return cache(lambda name: merged(tiny, folders[name]) if name else reference)


@pytest.fixture(scope="module")
def running(make_engine):
    return with_graphs(make_engine(**ON), (1, 2, 4))


@pytest.fixture
def live(running):
    yield running
    for name in running.adapters:
        running.unload_lora_adapter(name)


@pytest.mark.parametrize(
    "config", [{"max_loras": 2}, {"max_loras": 1, "num_shard": 3, "attention_backend": "torch", "speculate": 2}]
)
def test_more_adapters_than_slots_take_turns_beside_one_from_the_start(make_engine, folders, expected, config):
    engine = make_engine(lora_adapters=(f"given={folders['text']}",), max_batch_prefill_tokens=200, **ON | config)
    for name, folder in folders.items():
        engine.load_lora_adapter(name, folder)
    names = [*folders, None, "given"]
    for again in (False, True):
        completions = engine.generate([engine.request(CHAT, greedy(4, adapter_id=name)) for name in names])
        for name, completion in zip(names, completions, strict=True):
            assert_agrees(completion, CHAT, expected("text" if name == "given" else name))
            assert bool(completion.cached_tokens) == again  # an adapter that lost its slot keeps its pages


def test_a_name_that_is_loaded_again_shares_nothing_and_a_request_keeps_its_adapter(live, folders, expected, tmp_path):
    shutil.copytree(folders["all"], tmp_path, dirs_exist_ok=True)
    live.load_lora_adapter("a", tmp_path)
    old = live.request(CHAT, greedy(adapter_id="a"))
    shutil.copytree(folders["some"], tmp_path, dirs_exist_ok=True)
    with pytest.raises(SetupError, match="already loaded"):
        live.load_lora_adapter("a", tmp_path)
    live.load_lora_adapter("a", tmp_path, load_inplace=True)
    new = live.request(CHAT, greedy(adapter_id="a"))
    live.unload_lora_adapter("a")
    shutil.rmtree(tmp_path)
    with pytest.raises(RequestError, match="no adapter 'a'"):
        live.request(CHAT, greedy(adapter_id="a"))

    hits = live.scheduler.counts.image_hits
    for request, name in ((old, "all"), (new, "some")):
        [completion] = live.generate([request])
        assert_agrees(completion, CHAT, expected(name))
        assert not completion.cached_tokens
    assert live.scheduler.counts.image_hits == hits
    copy = Path(old.stored_adapter.folder)
    del old
    gc.collect()
    assert not copy.exists()


def test_a_preempted_request_keeps_its_slot(make_engine, folders, live):
    engine = make_engine(max_loras=1, max_total_tokens=128, max_batch_total_tokens=128, **ON)

    def answers(engine):
        for name in ("all", "some"):
            engine.load_lora_adapter(name, folders[name])
        asked = [([{"role": "system", "content": text}], name) for text in "xy" for name in ("all", "some")]
        return engine.generate([engine.request(chat, greedy(70, adapter_id=name)) for chat, name in asked])

    for ours, roomy in zip(answers(engine), answers(live), strict=True):
        assert_same(ours, roomy)
    assert engine.scheduler.preemptions >= 2


def test_captured_graphs_read_an_adapter_that_came_later(make_engine, monkeypatch, folders, expected):
    imitate_capture(monkeypatch)
    with flash_stand_ins(float32=True):
        config = {"attention_backend": "torch-flash", "cuda_graphs": (2,), "max_total_tokens": 1024, "max_loras": 1}
        engine = with_graphs(make_engine(**ON | config), (2,))
        for name in ("all", "text"):  # the second must also clear the layers that only the first has
            engine.load_lora_adapter(name, folders[name])
            before = Tape.replays
            assert_batch_agrees(engine, [CHATS["text"]], expected(name), greedy(3, adapter_id=name))
            assert Tape.replays >= before + 2


def test_in_16_bits_over_quantized_weights(tiny, folders, tmp_path):
    stored, plain = write_quantized("gptq in activation order", tiny, tmp_path)
    engine, folder = load(stored, num_shard=2, **ON), shutil.copytree(folders["all"], tmp_path / "adapter")
    tensors = load_file(folders["all"] / WEIGHTS)
    save_file({k: v.bfloat16() if "lora_A" in k else v.half() for k, v in tensors.items()}, folder / WEIGHTS)
    engine.load_lora_adapter("a", folder)
    assert_batch_agrees(engine, [CHAT], merged(plain, folder), greedy(3, adapter_id="a"))


def test_recurrent_layers_share_no_snapshot_with_the_old_adapter(make_engine, standin, tmp_path):
    engine, chat = make_engine("qwen3_5", num_shard=2, speculate=2, **ON), CHATS["several images"]
    for rank in (4, 2):
        write_adapter(standin("qwen3_5"), tmp_path, target_modules="all-linear", r=rank)
        engine.load_lora_adapter("a", tmp_path, load_inplace=True)
        first, again = (engine.chat(chat, greedy(3, adapter_id="a")) for _ in range(2))
        assert (first.cached_tokens, again.cached_tokens > 0) == (0, True)
        assert_agrees(again, chat, merged(standin("qwen3_5"), tmp_path))


def weights(change):
    def edit(folder):
        save_file({k: change(v.clone()) for k, v in load_file(folder / WEIGHTS).items()}, folder / WEIGHTS)

    return edit


def config(**changes):
    return lambda folder: edit_json(folder / "adapter_config.json", **changes)


@pytest.mark.parametrize(
    ("spoil", "message"),
    [
        (weights(lambda tensor: tensor.fill_(torch.nan)), "not finite"),
        (config(lora_alpha=1e9), "not finite in float16"),
        (weights(torch.Tensor.int), "is in I32"),
        (weights(lambda tensor: tensor[:, :1].contiguous()), "for another model"),
        (config(use_dora=True), "use_dora"),
        (config(r=0), "its r or rank_pattern has 0"),
        (config(lora_alpha="8"), "its lora_alpha or alpha_pattern has '8'"),
        (config(rank_pattern=[1]), "not an object"),
        (config(alpha_pattern={"(": 1}), "cannot be matched"),
        (config(alpha_pattern={r"(.|..|.)*(.*)*\2\2\d": 1}), "cannot be matched"),
        (lambda folder: (folder / WEIGHTS).write_bytes(b"cut off"), "/bad/adapter_model.safetensors is cut off"),
        (lambda folder: (folder / WEIGHTS).write_bytes(bytes(2**25)), "more than .* bytes, so it holds whole layers"),
        (lambda folder: (folder / WEIGHTS).rename(folder / "adapter_model.bin"), "is a pickle"),
        (lambda folder: (folder / "adapter_config.json").write_text("[]"), "must hold a JSON object"),
        (lambda folder: (folder / "adapter_config.json").write_text("[" * 10**5), "cannot be read as JSON"),
    ],
)
def test_a_bad_adapter_is_refused_and_leaves_nothing(live, folders, tmp_path, monkeypatch, spoil, message):
    monkeypatch.setattr("engine.checkpoint.adapters._MATCH_SECONDS", 0.05)
    spoil(folder := shutil.copytree(folders["text"], tmp_path / "bad"))
    copies = set(Path(live._adapter_store.name).iterdir())
    with pytest.raises(SetupError, match=message):
        live.load_lora_adapter("a", folder)
    assert live.adapters == ()
    assert set(Path(live._adapter_store.name).iterdir()) <= copies


def test_other_mistakes_are_named(engine, live, tiny, tmp_path):
    write_adapter(tiny, tmp_path, target_modules=["q_proj"], r=7)
    with pytest.raises(SetupError, match=r"its rank is 7, and the limit is 6 \(--max-lora-rank\)"):
        live.load_lora_adapter("a", tmp_path)
    with pytest.raises(SetupError, match="set allow_runtime_lora_updating"):
        engine.load_lora_adapter("a", tmp_path)
    with pytest.raises(SetupError, match="no adapter a"):
        live.unload_lora_adapter("a")


def test_a_copy_that_was_changed_is_never_served(live, folders, expected):
    live.load_lora_adapter("a", folders["all"])
    request = live.request(CHAT, greedy(adapter_id="a"))
    weights(torch.neg)(Path(request.stored_adapter.folder))
    with pytest.raises(AdapterUnreadable, match="has been changed"):
        live.generate([request])
    live.load_lora_adapter("a", folders["all"], load_inplace=True)
    assert_batch_agrees(live, [CHAT], expected("all"), greedy(2, adapter_id="a"))
