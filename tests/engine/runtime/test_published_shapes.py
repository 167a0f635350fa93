"""The published models at full width, on tensors without memory."""

from dataclasses import replace

import pytest
import torch
from torch._subclasses import FakeTensorMode
from torch.utils._python_dispatch import TorchDispatchMode
from torch.utils._pytree import tree_leaves

from engine.config import EngineConfig
from engine.runtime import graphs
from engine.runtime.synthetic import blank_image, clean_up, synthetic_plan
from engine.types import Limits, Sampling
from tests.support.published import META, SIZES, weightless_rank, write_config
from tests.support.tape import WAITS

pytest.importorskip("triton")


def gpu_config(name, tmp_path, num_shard):
    """Layers are all alike, so three of them show what eighty would."""
    return EngineConfig(write_config(name, tmp_path, depth=3), device="cuda", dtype="bfloat16", num_shard=num_shard)


@pytest.mark.parametrize("num_shard", [1, 2, 3, 4, 8])
@pytest.mark.parametrize("name", SIZES)
def test_every_rank_issues_the_same_collectives(monkeypatch, tmp_path, name, num_shard):
    config, issued = gpu_config(name, tmp_path, num_shard), []
    for rank in range(num_shard):
        with FakeTensorMode(allow_non_fake_inputs=True):
            runner, collectives, reads = weightless_rank(monkeypatch, config, rank)
            prefill = synthetic_plan([300, 1, 7], 256, [blank_image(400, runner.spec.vision)])
            results = [runner.step(plan) for plan in (prefill, clean_up(prefill), synthetic_plan([1] * 5, 256))]
        assert [len(result.token_ids) for result in results] == ([3, 0, 5] if rank == 0 else [0, 0, 0])
        assert len(reads) == (2 if rank == 0 else 0)
        issued.append(collectives)
    assert all(collectives == issued[0] for collectives in issued)
    # Two for each block and one for the merger; then twice the embedding, two for each layer, and the logits.
    assert len(issued[0]) == (0 if num_shard == 1 else 2 * 3 + 1 + 2 * (1 + 2 * runner.spec.text.num_layers + 1))
    assert all(dtype == torch.bfloat16 for _, _, dtype in issued[0])


class Waits(TorchDispatchMode):
    """Lists the operators that would make the host wait for a GPU."""

    def __init__(self):
        super().__init__()
        self.found = []

    def __torch_dispatch__(self, op, types, args=(), kwargs=None):
        kwargs = kwargs or {}
        with self:
            if (out := op.decompose(*args, **kwargs)) is not NotImplemented:
                return out
        out = op(*args, **kwargs)
        devices = {t.device for t in tree_leaves((args, kwargs, out)) if isinstance(t, torch.Tensor) and t.dim()}
        queued = kwargs.get("non_blocking") or (op == torch.ops.aten.copy_.default and args[2:] == (True,))
        if op.overloadpacket in WAITS or (len(devices) > 1 and not queued):
            self.found.append(op)
        return out


class MadeOnTheDevice(torch.overrides.TorchFunctionMode):
    """A tensor made from a Python list is copied with a wait, and the dispatcher does not see it."""

    def __torch_function__(self, function, types, args=(), kwargs=None):
        out = function(*args, **(kwargs or {}))
        from_list = function in (torch.tensor, torch.as_tensor, torch.Tensor.new_tensor)
        by_list = function in (torch.Tensor.__getitem__, torch.Tensor.__setitem__) and isinstance(args[1], list)
        assert not by_list
        assert not (from_list and out.device == META)
        return out


@pytest.mark.parametrize("static", [False, True])
@pytest.mark.parametrize("rank", [0, 1])
def test_a_decode_step_waits_only_to_read_its_tokens(monkeypatch, tmp_path, rank, static):
    runner, _, reads = weightless_rank(monkeypatch, gpu_config("2B", tmp_path, 2), rank)
    if static:
        monkeypatch.setattr(graphs, "require_close", lambda *args: None)  # there are no values to compare
        with torch.inference_mode():
            runner.allocate_cache(4)
            runner.graphs = graphs.DecodeGraphs(
                runner._decode, runner.cache, runner.builder, Limits(999, 1000, 9, 8, 4, 256)
            )
            runner.graphs.prepare([8], bool)
    plan = synthetic_plan([1] * 4, 256)
    rules = [Sampling(9), Sampling(9, 0.5, top_k=5, logit_bias={1: 1}), Sampling(9, presence_penalty=1)]
    plan.admitted[1:] = [a._replace(sampling=r, output_ids=[3]) for a, r in zip(plan.admitted[1:], rules, strict=True)]
    assert bool(runner.graphs and runner.graphs.covers(plan)) == static
    with MadeOnTheDevice(), Waits() as waits:
        runner.step(plan)
    assert (waits.found, len(reads)) == ([], 1 if rank == 0 else 0)

    reads.clear()  # in a step that was planned ahead, the other ranks read rank 0's last tokens
    with MadeOnTheDevice(), Waits() as waits:
        runner.step(replace(plan, admitted=[], ahead=True))
    assert (waits.found, len(reads)) == ([], 1)


def test_that_check_notices_a_blocking_copy():
    with torch.inference_mode(), Waits() as waits:
        torch.zeros(3).to(META)
        torch.zeros(3).to(META, non_blocking=True)
    assert len(waits.found) == 1
