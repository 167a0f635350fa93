"""The row for peak memory. Linux only."""

import torch

from engine.config import EngineConfig
from engine.kernels.precision import select_precision
from engine.parallel.plan import plan_shards
from engine.planning.sizes import kv_bytes_per_token
from engine.types import pages_for
from scripts.bench.long_context import status_mib
from scripts.bench.targets.arena import Arena
from scripts.bench.targets.ours import Ours
from scripts.bench.targets.results import TargetRow

MIB = 2**20


def peak_memory(arena: Arena, ours: Ours) -> TargetRow:
    """The shard's peak since it started, so loading counts too."""
    [shard] = ours.server.shards()
    peak, weights = status_mib(shard.pid, "VmHWM"), arena.weight_bytes / MIB
    cache = _touched_cache_bytes(arena, ours) / MIB
    tree = sum(process.memory_full_info().pss for process in ours.processes()) / MIB
    detail = (
        f"the shard's peak of {peak:,.0f} MiB, less {cache:,.0f} of KV cache, over {weights:,.0f} of weights; "
        f"all processes together then held {tree:,.0f} MiB (PSS)"
    )
    target = 1.25 if arena.full_size else None
    return TargetRow("Peak memory over the weights", (peak - cache) / weights, target, detail, ceiling=True)


def _touched_cache_bytes(arena: Arena, ours: Ours) -> int:
    """The prefix cache keeps every full page, so each request so far has left that many in memory."""
    config = EngineConfig(str(arena.checkpoint), device="cpu")
    lengths = [t.prompt_tokens + t.output_tokens - (t.cached_tokens or 0) for t in ours.history]
    tokens = sum(pages_for(length, config.page_size) - 1 for length in lengths) * config.page_size
    return tokens * cache_bytes_per_token(arena)


def cache_bytes_per_token(arena: Arena) -> int:
    config = EngineConfig(str(arena.checkpoint), device="cpu")
    itemsize = select_precision(config, torch.device("cpu")).dtype.itemsize
    return kv_bytes_per_token(arena.spec, plan_shards(arena.spec, 1)[0], itemsize)
