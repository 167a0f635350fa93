"""The published models at full width, on tensors without memory."""

import json
from dataclasses import replace

import numpy as np
import pytest
import torch
from safetensors.torch import save_file
from torch._subclasses import FakeTensorMode

pytest.importorskip("triton")

from engine.checkpoint.stored_adapters import folder_files, store_adapter
from engine.config import EngineConfig
from engine.runtime import graphs
from engine.runtime.batch import Padding
from engine.runtime.synthetic import blank_image, clean_up, synthetic_plan
from engine.types import AdapterLoad, Image
from tests.support.mixed_load import RULES, add_request
from tests.support.published import META, SIZES, core_over, weightless_rank, write_config, write_shallow
from tests.support.waits import MadeOnTheDevice, Operators, noting_waits


def gpu_config(folder, **settings):
    return EngineConfig(folder, device="cuda", dtype="bfloat16", **settings)


@pytest.mark.parametrize("num_shard", [1, 2, 3, 4, 8])
@pytest.mark.parametrize("name", SIZES)
def test_every_rank_issues_the_same_collectives(monkeypatch, tmp_path, name, num_shard):
    config, issued = gpu_config(write_config(name, tmp_path, depth=3), num_shard=num_shard), []  # layers are all alike
    for rank in range(num_shard):
        with FakeTensorMode(allow_non_fake_inputs=True):
            runner, collectives, reads = weightless_rank(monkeypatch, config, rank)
            limits = runner.limits
            prefill = synthetic_plan([300, 1, 7], limits, [blank_image(400, runner.spec.vision)])
            two_images = [replace(blank_image(4, runner.spec.vision), key=key) for key in "ab"]
            plans = (prefill, clean_up(prefill), synthetic_plan([1] * 5, limits, two_images))
            results = [runner.launch(plan).result() for plan in plans]
        assert [len(result.token_ids) for result in results] == ([3, 0, 5] if rank == 0 else [0, 0, 0])
        assert bool(reads) == (rank == 0)
        issued.append(collectives)
    assert all(collectives == issued[0] for collectives in issued)
    # Splitting takes two all-reduces per block and one for the merger. Giving each rank whole images takes one.
    split = 2 * 3 + 1
    encoding = split + (1 if num_shard <= 4 else split)
    # Each step has one collective for the embedding, two for each layer, and one for the logits.
    assert len(issued[0]) == (0 if num_shard == 1 else encoding + 2 * (1 + 2 * runner.spec.text.num_layers + 1))
    assert all(dtype == torch.bfloat16 for _, _, dtype in issued[0])


def write_adapter(folder):
    folder.mkdir()
    factors = {"A": torch.zeros(4, 3584), "B": torch.zeros(3584, 4)}
    names = {
        f"model.layers.{i}.self_attn.o_proj.lora_{k}.weight": v.clone() for i in (0, 1) for k, v in factors.items()
    }
    save_file(names, folder / "adapter_model.safetensors")
    (folder / "adapter_config.json").write_text(json.dumps({"peft_type": "LORA", "r": 4}))
    return (f"a={folder}",)


@pytest.mark.parametrize(("num_shard", "rank", "static"), [(1, 0, True), (2, 0, False), (2, 1, True)])
@pytest.mark.parametrize("model", ["7b", "30b-a3b", "7b-awq", "7b-fp8", "7b-qwen2.5", "3.5-27b", "adapter"])
def test_no_step_waits_but_for_the_late_read_of_its_tokens(monkeypatch, tmp_path, model, num_shard, rank, static):
    adapters = write_adapter(tmp_path / "adapter") if model == "adapter" else ()
    config = gpu_config(
        write_shallow("7b" if adapters else model, tmp_path), num_shard=num_shard, lora_adapters=adapters
    )
    runner, _, reads = weightless_rank(monkeypatch, config, rank)
    if static:
        monkeypatch.setattr(graphs, "require_close", lambda *args: None)  # there are no values to compare
        with torch.inference_mode():
            runner.graphs.prepare([Padding(8, 8, adapters=bool(adapters))], bool)
        assert not runner.graphs.fell_back
    core, waits, events = core_over(runner), [], []
    monkeypatch.setattr(core._executor, "submit", lambda plan: events.append(len(reads)) or runner.launch(plan))
    for i, rules in enumerate(RULES):
        add_request(core, runner.spec, str(i), 1500, [(4, 5)], 9, "a" if adapters and i else None, **rules)
    with MadeOnTheDevice(), noting_waits(waits):
        if rank:  # other ranks get no results, so give them plans that need none
            for plan in (core.scheduler.plan(), core.scheduler.plan_ahead()):
                runner.launch(plan)
            runner.launch(replace(synthetic_plan([1] * 4, runner.limits), num_pending=4))
        else:
            steps = [core.step() for _ in range(5)]
            assert steps[-1].plan.only_decodes
            assert bool(runner.graphs.covering(steps[-1].plan)) == static
            assert events[:2] == [0, 0]  # the second step was launched before the first was read
    assert waits == []
    assert bool(reads) == (rank == 0)


def test_a_step_that_installs_an_adapter_does_not_wait(monkeypatch, tmp_path):
    config = gpu_config(write_shallow("7b", tmp_path), allow_runtime_lora_updating=True)
    runner, *_ = weightless_rank(monkeypatch, config)
    write_adapter(folder := tmp_path / "adapter")
    stored = store_adapter("a", folder_files(folder, "a"), tmp_path, runner.spec, config.max_lora_rank)
    runner.adapters.read(AdapterLoad(1, stored))
    add_request(core := core_over(runner), runner.spec, "0", 20, [(4, 5)], 9, stored.key)
    with MadeOnTheDevice(), noting_waits(waits := []):
        core.step()
    assert (waits, runner.builder.adapter_numbers[stored.key]) == ([], 2)


def test_that_check_notices_a_blocking_copy():
    with torch.inference_mode(), noting_waits(waits := []):
        torch.zeros(3).to(META)
        torch.zeros(3).to(META, non_blocking=True)
    assert len(waits) == 1


def encoder_launches(monkeypatch, folder):
    """Each launch's name, and the bytes of the tensors that it reads and writes, for a 1080p picture."""
    launches = []

    def triton_launch(kernel, args, settings):
        tensors = [arg for arg in args if isinstance(arg, torch.Tensor)]
        twice = tensors[1].nbytes if kernel.fn.__name__ == "_add_norm_kernel" else 0  # it reads and writes the residual
        launches.append((kernel.fn.__name__, sum(tensor.nbytes for tensor in tensors) + twice))

    def torch_launch(op, args, kwargs, tensors):
        if not (op.is_view or "empty" in str(op) or "unsafe_view" in str(op)):
            launches.append((str(op), sum(tensor.nbytes for tensor in tensors if tensor.is_meta)))

    runner, *_ = weightless_rank(monkeypatch, gpu_config(folder), on_launch=triton_launch)
    side = runner.spec.vision.token_side
    with torch.inference_mode(), Operators(torch_launch):
        runner.features.split([Image("a", np.zeros((39 * side, 69 * side, 3), np.uint8), (39, 69))], runner.kernels)
    return launches


@pytest.mark.parametrize("model", ["7b", "7b-qwen2.5", "30b-a3b"])
def test_a_vision_block_takes_at_most_ten_launches(monkeypatch, tmp_path, model):
    shallow = len(encoder_launches(monkeypatch, write_shallow(model, tmp_path / "2")))
    assert 0 < len(encoder_launches(monkeypatch, write_shallow(model, tmp_path / "3", blocks=3))) - shallow <= 10


def test_the_encoder_moves_few_bytes_outside_products_and_attention(monkeypatch, tmp_path):
    launches = encoder_launches(monkeypatch, write_config("7B", tmp_path))
    moved = sum(size for name, size in launches if "mm." not in name and "attention" not in name)
    with_an_operator_for_each_step = 69.68e9  # counted in the same way at commit e998932
    assert 32 * 10764 * 1280 * 2 * 16 < moved <= with_an_operator_for_each_step / 3
