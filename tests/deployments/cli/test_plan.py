import json
import re

import pytest
import torch

from deployments.cli import serve
from deployments.cli.parser import main
from deployments.cli.plan import card_bytes, size_bytes
from deployments.cli.server_process import free_port
from deployments.settings import Settings
from engine.checkpoint.files import Checkpoint
from engine.config import EngineConfig
from engine.errors import SetupError
from engine.parallel.group import Group
from engine.runtime.runner import Runner
from tests.support.checkpoints import rewritten, tensors_of
from tests.support.published import write_config
from tests.support.quantized import write_quantized


@pytest.fixture
def plan(tmp_path, capsys):
    def run(name, line, table=False):
        main(["plan", "--model-id", write_config(name, tmp_path / name), *line.split(), *([] if table else ["--json"])])
        return capsys.readouterr().out if table else json.loads(capsys.readouterr().out)

    return run


def test_the_whole_models_figures_do_not_depend_on_the_shards(plan):
    for shards in (1, 8):
        answer = plan("2B", f"--gpu-memory 24GiB --num-shard {shards} --max-total-tokens 20001")
        assert (answer["weight_bytes"], answer["kv_bytes_per_token"], answer["fits"]) == (
            2 * 2_208_985_600,
            28_672,
            True,
        )
    assert answer["tokens_per_1080p_image"] == 39 * 69


def planned_weights(folder, capsys):
    main(["plan", "--model-id", str(folder), "--gpu", "L4", "--json"])
    return json.loads(capsys.readouterr().out)["weight_bytes"]


@pytest.mark.parametrize("layout", ["one file", "an index alone", "a pickle", "a pickle from before zip files"])
def test_a_head_in_the_files_is_counted_though_the_config_says_tied(tiny, tmp_path, capsys, layout):
    tensors = tensors_of(tiny)
    tensors["lm_head.weight"] = -tensors["model.embed_tokens.weight"]
    folder = rewritten(tiny, tmp_path / "model", tensors if layout == "one file" else {})
    if layout == "an index alone":
        index = {"weight_map": dict.fromkeys(tensors, "model-1.safetensors")}
        (folder / "model.safetensors.index.json").write_text(json.dumps(index))
    elif "pickle" in layout:
        torch.save(tensors, folder / "pytorch_model.bin", _use_new_zipfile_serialization=layout == "a pickle")
    assert planned_weights(folder, capsys) == sum(tensor.nbytes for tensor in tensors.values()) == 2_952_448


def test_an_embedding_that_is_saved_as_the_head_is_counted_once(tiny, tmp_path, capsys):
    tensors = {name.replace("model.embed_tokens", "lm_head"): tensor for name, tensor in tensors_of(tiny).items()}
    folder = rewritten(tiny, tmp_path / "model", tensors)
    assert planned_weights(folder, capsys) == sum(tensor.nbytes for tensor in tensors.values())


def test_the_files_say_which_layers_are_quantized(tiny, tmp_path, capsys):
    """The config lists the head as left alone and every layer of the decoder as quantized, and both are wrong."""
    tensors = tensors_of(tiny)
    source = rewritten(tiny, tmp_path / "model", tensors | {"lm_head.weight": -tensors["model.embed_tokens.weight"]})
    stored, _ = write_quantized("fp8 by row", source, tmp_path, layers=r"(lm_head|model\.layers\.1\..*_proj)\.weight")
    assert planned_weights(stored, capsys) == sum(tensor.nbytes for tensor in tensors_of(stored).values())


def test_the_parts_add_up_to_the_card(plan):
    answer = plan("7B", "--gpu L4 --num-shard 3")
    rank = answer["fullest_rank"]
    used = sum(rank[f"{part}_bytes"] for part in ("weight", "step", "image_cache", "overhead", "kv_cache"))
    assert 64 <= (answer["gpu_memory_bytes"] - used) / rank["kv_bytes_per_token"] < 65  # the scratch page
    assert rank["rank"] == 0  # it has two of the four KV heads


@pytest.mark.parametrize(
    ("name", "line", "kinds"),
    [
        (
            "7B",
            "--gpu-memory 20.3GiB --max-total-tokens 32768",
            ["more GPUs", "smaller images", "shorter", "8-bit"],
        ),
        ("7B", "--gpu-memory 18.6GiB --max-total-tokens 8192", ["more GPUs", "smaller images", "shorter", "8-bit"]),
        ("7B", "--gpu T4", ["more GPUs", "8-bit"]),
        ("72B", "--gpu H100 --max-total-tokens 8192", ["more GPUs", "4-bit"]),
        ("7B", "--gpu L4 --dtype float32", ["more GPUs", "16 bits", "8-bit"]),
        ("7B", "--gpu L4 --max-batch-size 4096", ["more GPUs", "fewer requests", "8-bit"]),
        ("7B", "--gpu L4 --cuda-memory-fraction 0.6", ["more GPUs", "whole card", "8-bit"]),
        ("7B", "--gpu L4 --max-input-tokens 90000", ["more GPUs", "shorter", "8-bit"]),
        ("72B", "--gpu-memory 2GiB", ["No one change"]),
    ],
)
def test_each_advised_change_fits_and_a_smaller_one_does_not(plan, name, line, kinds):
    answer = plan(name, line)
    assert not answer["fits"]
    assert len(answer["advice"]) == len(kinds), answer["advice"]
    for advice, kind in zip(answer["advice"], kinds, strict=True):
        assert kind in advice
        if named := re.search(r"--quantize [\w-]+", advice):
            assert plan(name, f"{line} {named[0]}")["fits"]
        if flags := re.findall(r"(--[a-z-]+) (\d+)", advice):
            assert plan(name, " ".join([line, *map(" ".join, flags)]))["fits"]
            step = {"--num-shard": -1, "--max-pixels": 784}
            nearer = [f"{flag} {int(value) + step.get(flag, 1)}" for flag, value in flags]
            if "whole card" not in advice:
                fraction = float(re.findall(r"fraction (\S+)", f"fraction 1 {line}")[-1]) - 0.01  # what it leaves spare
                assert not plan(name, " ".join([line, *nearer, f"--cuda-memory-fraction {fraction}"]))["fits"]


def test_the_table(plan):
    text = plan("7B", "--gpu L4 --max-total-tokens 20001", table=True)
    for label in ("Weights", "vision peak", "prefill peak", "KV cache", "Longest context", "1080p", "It fits"):
        assert label in text
    assert "- It fits on more GPUs: --num-shard 2." in plan("7B", "--gpu T4", table=True)


def test_a_v100_is_planned_with_a_warning(capsys):
    assert card_bytes("V100-32GB") == 32 * 2**30
    assert "default wheel does not support the V100" in capsys.readouterr().err


def test_cards_and_sizes_as_people_write_them():
    assert card_bytes("NVIDIA L4") == card_bytes("l4") == size_bytes("23034 MiB")
    assert card_bytes("NVIDIA GeForce RTX 4090") == card_bytes("4090")
    assert card_bytes("a100-80") == card_bytes("A100 80GB") == size_bytes("80Gi") == size_bytes("80")
    assert size_bytes("24GB") == 24 * 10**9


@pytest.mark.parametrize(
    ("line", "message"), [("--gpu A100", "A100-40GB, A100-80GB;"), ("--gpu-memory 23034", "23034MiB"), ("", "--gpu")]
)
def test_an_unclear_card_is_refused(plan, capsys, line, message):
    with pytest.raises(SystemExit):
        plan("2B", line)
    assert message in capsys.readouterr().err


def test_the_server_refuses_with_the_same_advice_before_it_downloads(plan, tmp_path, monkeypatch):
    answer = plan("7B", "--gpu L4 --max-total-tokens 131072")
    card = type("Card", (), {"total_memory": answer["gpu_memory_bytes"]})
    monkeypatch.setattr(serve, "visible_gpus", lambda: 1)
    monkeypatch.setattr(torch.cuda, "get_device_properties", lambda device: card)
    monkeypatch.setattr(torch.cuda, "get_device_capability", lambda device: (8, 9))
    monkeypatch.setattr(torch.cuda, "mem_get_info", lambda device: (card.total_memory - 2**28, card.total_memory))
    monkeypatch.setattr(torch.cuda, "memory_reserved", lambda device: 0)
    monkeypatch.delattr(Checkpoint, "weight_files")

    model = {"model_id": str(tmp_path / "7B"), "max_total_tokens": 131072}
    with pytest.raises(SetupError) as by_the_command:
        serve.run_server(Settings(**model, port=free_port()))
    with pytest.raises(SetupError) as by_a_shard:
        Runner(EngineConfig(**model, device="cuda"), Group(), torch.device("cuda"))
    assert str(by_the_command.value) == str(by_a_shard.value) == " ".join([answer["problem"], *answer["advice"]])


def test_the_states_of_the_27b_are_counted_and_limit_the_batch(standin, tmp_path, capsys):
    text = {"hidden_size": 5120, "intermediate_size": 17408, "num_hidden_layers": 64, "vocab_size": 248320}
    text |= {"num_attention_heads": 24, "num_key_value_heads": 4, "linear_num_value_heads": 48}
    folder = rewritten(standin("qwen3_5"), tmp_path / "27b", text_config=text, tie_word_embeddings=False)
    main(line := ["plan", "--model-id", str(folder), "--gpu", "L40S", "--num-shard", "3", "--max-batch-size", "256"])
    assert re.search(r"Recurrent states .* of 56\.1 MiB: up to \d+ running requests", capsys.readouterr().out)
    main([*line, "--json"])
    answer = json.loads(capsys.readouterr().out)
    assert (answer["kv_bytes_per_token"], answer["bytes_per_state"]) == (2**16, 48 * 4 * (48 * 128 * 128 + 3 * 10240))
    assert answer["fullest_rank"]["state_bytes"] == answer["recurrent_states"] * answer["bytes_per_state"] * 6 // 16
    assert answer["max_batch_size"] < min(256, answer["recurrent_states"])
