"""Finding out what memory there is, and how many tokens of KV cache it leaves."""

import logging
from collections.abc import Callable, Iterator
from contextlib import contextmanager

import torch

from engine.checkpoint.spec import ModelSpec
from engine.config import EngineConfig
from engine.errors import DoesNotFit
from engine.kernels.linear import packs_weights
from engine.kernels.precision import select_precision
from engine.planning import sizes
from engine.planning.fit import GIB, Hardware, RankPlan, runtime_bytes, withheld_bytes
from engine.planning.host import host_memory

logger = logging.getLogger(__name__)

_CPU_CACHE_BYTES = 2 * GIB  # the default for one model copy, if a full-length request needs less


def find_hardware(config: EngineConfig, device: torch.device, sharers: int, in_use: bool = True) -> Hardware:
    """Describe one of `sharers` equal shares of a GPU or the host. Unless `in_use`, it allocates nothing there."""
    precision = select_precision(config, device)
    dtype = precision.dtype
    if device.type == "cpu":
        copies = precision.int8 if precision.native else packs_weights(device, dtype)
        return Hardware(False, host_memory() // sharers, dtype.itemsize, 0, copies, precision.native)
    total, taken = torch.cuda.get_device_properties(device).total_memory, 0
    if in_use and sharers == 1:
        free = torch.cuda.mem_get_info(device)[0] + torch.cuda.memory_reserved(device)
        taken = max(0, total - free - runtime_bytes(config))
    return Hardware(True, total // sharers, dtype.itemsize, taken)


def cuda_cache_tokens(
    config: EngineConfig, spec: ModelSpec, plan: RankPlan, itemsize: int, run_largest_step: Callable[[], None]
) -> int:
    """The profile run: how many tokens fit in the GPU's free memory, less the largest step's measured peak."""
    torch.cuda.empty_cache()
    torch.cuda.reset_peak_memory_stats()
    run_largest_step()
    torch.cuda.synchronize()
    torch.cuda.empty_cache()
    peak = torch.cuda.max_memory_reserved() - torch.cuda.memory_reserved()
    logger.info("The largest step took %.2f GiB, and %.2f was predicted.", peak / GIB, max(plan.peaks) / GIB)
    free, total = torch.cuda.mem_get_info()
    # An image's features outlive the step that encoded them if its prompt is prefilled in chunks.
    features = sizes.feature_bytes(spec, sizes.largest_step(config, spec), itemsize)
    later = plan.image_cache + sizes.table_bytes(config, spec) + withheld_bytes(config, total)
    return max(0, (free - peak - features - later) // plan.kv_bytes_per_token)


def cpu_cache_tokens(config: EngineConfig, spec: ModelSpec, plan: RankPlan) -> int:
    """Size a modest cache that holds a full-length request. A profile run would take minutes, so it is estimated."""
    token_bytes, length = plan.kv_bytes_per_token, config.wanted_length(spec)
    if plan.room < plan.step + length * token_bytes:
        logger.warning(
            "The largest image and the longest request together would need %.1f GiB per shard, and %.1f GiB is left. "
            "Lower --max-pixels or --max-total-tokens to be safe.",
            (plan.step + length * token_bytes) / GIB,
            plan.room / GIB,
        )
    modest = min(_CPU_CACHE_BYTES // (config.num_shard * token_bytes), config.max_batch_size * length)
    wanted = config.max_batch_total_tokens or max(length, min(modest, (plan.room - plan.step) // token_bytes))
    return min(wanted, plan.cache_tokens)


@contextmanager
def explaining_out_of_memory(doing: str) -> Iterator[None]:
    try:
        yield
    except torch.OutOfMemoryError:
        raise DoesNotFit(
            f"The GPU ran out of memory while {doing}. Raise --num-shard, or lower --max-pixels, "
            "--max-batch-prefill-tokens or --cuda-memory-fraction."
        ) from None
