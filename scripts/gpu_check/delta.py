"""The kernels of Gated DeltaNet on their own: their speed beside the device's ceilings, and a very large pool."""

from collections.abc import Iterator
from functools import partial
from itertools import accumulate
from typing import Any

import torch

from engine.kernels.contract import DeltaWeights, GatedDelta, StateLayout
from engine.kernels.select import DELTA_ROLES, PLAIN, TRITON, load_kernel
from engine.kernels.self_check import Shapes, check_kernel
from engine.layers.gated_delta import GatedDeltaNet
from engine.local import Engine
from engine.runtime.ranks import ThreadRanks
from engine.runtime.runner import Runner
from scripts.gpu_check import ceilings, watching


def timings(engine: Engine, bandwidth: float, peak: float) -> Iterator[tuple[str, float, float]]:
    """Yields a kind of step, the seconds of one layer's kernels, and the share of the ceiling that they reach.

    The ceiling is that of memory or of arithmetic, whichever is lower. This overwrites the engine's states.
    """
    assert isinstance(engine.ranks, ThreadRanks)
    [runner], linear = engine.ranks.runners, engine.spec.text.linear_attention
    if not linear:
        return
    prompt, many = 4096 if runner.device.type == "cuda" else 128, min(64, engine.limits.num_states)
    steps = {
        "decoding one request": [1],
        f"decoding {many}": [1] * many,
        f"a prefill of {prompt:,} tokens": [prompt],
        f"that beside {many - 1} decodes": [1] * (many - 1) + [prompt],
    }
    for name, lengths in steps.items():
        moved = ceilings.delta_bytes(linear, sum(lengths), len(lengths), runner.dtype.itemsize)
        floor = max(moved / bandwidth, ceilings.delta_operations(linear, sum(lengths)) / peak)
        seconds = _layer_seconds(runner, lengths)
        yield f"One layer's delta rule, {name}", seconds, floor / seconds


@torch.inference_mode()
def _layer_seconds(runner: Runner, lengths: list[int]) -> float:
    """The mean over the layers. Each has its own pool, so that as in a real step few states are in the L2 cache."""
    layers = [
        (layer.attention, cache.states)
        for layer, cache in zip(runner.text.layers, runner.caches, strict=False)
        if isinstance(layer.attention, GatedDeltaNet)
    ]
    x = torch.randn(sum(lengths), runner.spec.text.hidden_size, dtype=runner.dtype, device=runner.device)
    inputs, slots = (layers[0][0].qkvz(x, None), layers[0][0].ba(x, None)), list(range(len(lengths)))
    integers = partial(torch.tensor, dtype=torch.int32, device=runner.device)
    kernel = runner.kernels.delta_prefill if max(lengths) > 1 else runner.kernels.delta_decode
    assert kernel
    rule = kernel(StateLayout(integers([0, *accumulate(lengths)]), integers(slots), integers(slots)))

    def run() -> torch.Tensor:
        for layer, pools in layers:
            out = rule(*inputs, layer.weights, *pools)
        return out

    for _, pools in layers:
        for pool in pools:
            pool[: len(slots)].zero_()
    if runner.device.type == "cpu":
        return ceilings.seconds(run) / len(layers)
    run()
    with watching.timeline() as card:  # which leaves out the time that Python takes to launch them
        run()
    return card.busy_seconds / len(layers)


def check_last_slots(shapes: Shapes, device: torch.device, dtype: torch.dtype, skipped: int) -> None:
    """Run Triton's self-checks with every slot moved up by `skipped`. Raises what `check_kernel` raises."""

    def moved_up(kernel: Any, layout: StateLayout) -> GatedDelta:
        sources, targets = (torch.where(slots < 0, slots, slots + skipped) for slots in layout[1:])
        rule = kernel(StateLayout(layout.query_starts, sources, targets))

        def run(qkvz: torch.Tensor, ba: torch.Tensor, weights: DeltaWeights, *pools: torch.Tensor) -> torch.Tensor:
            large = [pool.new_zeros(skipped + len(pool), *pool.shape[1:]) for pool in pools]
            for whole, pool in zip(large, pools, strict=True):
                whole[skipped:] = pool
            out = rule(qkvz, ba, weights, *large)
            for whole, pool in zip(large, pools, strict=True):
                pool.copy_(whole[skipped:])
            return out

        return run

    for role in DELTA_ROLES:
        kernel = partial(moved_up, load_kernel(role, TRITON))
        check_kernel(role, kernel, load_kernel(role, PLAIN), shapes, device, dtype)
