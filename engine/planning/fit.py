"""Dividing a rank's memory between weights, the largest step and the KV cache."""

from dataclasses import dataclass

from engine.checkpoint.spec import ModelSpec
from engine.config import EngineConfig
from engine.parallel.plan import Slice, plan_shards
from engine.planning import sizes
from engine.planning.weights import Storage, rank_bytes

GIB = 2**30

# Allowances, not measurements. On a GPU the server replaces the first two with what it finds free.
CUDA_CONTEXT_BYTES = GIB // 2
NCCL_BYTES = GIB // 2
_GRAPH_BYTES = GIB // 2
_CUDA_MARGIN = 0.05  # of the card: fragmentation, and libraries' workspaces
_CPU_PROCESS_BYTES = GIB // 2  # Python, torch and Ray


@dataclass(frozen=True)
class Hardware:
    """What one rank has."""

    gpu: bool
    memory: int  # the card's, or this rank's share of the host's
    itemsize: int = 2  # of weights, activations and the cache
    taken: int = 0  # by other programs
    copies_tied_head: bool = False  # see `engine.kernels.linear`
    native: bool = False  # see `engine.kernels.precision`


@dataclass(frozen=True)
class RankPlan:
    rank: int
    weights: int
    peaks: sizes.Peaks
    step: int  # the largest peak, and the features of an image that is still being consumed
    image_cache: int
    overhead: int
    kv_bytes_per_token: int
    room: int  # what is left for the cache; negative if even the rest does not fit

    @property
    def cache_tokens(self) -> int:
        return max(0, self.room // self.kv_bytes_per_token)


def plan_rank(config: EngineConfig, spec: ModelSpec, hardware: Hardware, mine: Slice, rank: int) -> RankPlan:
    size, largest = hardware.itemsize, sizes.largest_step(config, spec)
    weights = rank_bytes(spec, mine, rank, storage(spec, hardware))
    peaks = sizes.step_peaks(spec, mine, rank, largest, size)
    step = max(peaks) + sizes.feature_bytes(spec, largest, size)
    token_bytes = sizes.kv_bytes_per_token(spec, len(mine.kv_heads), config.cache_itemsize(size))
    image_cache = sizes.image_cache_bytes(config, spec, size)
    if hardware.gpu:
        overhead = runtime_bytes(config) + withheld_bytes(config, hardware.memory) + hardware.taken
        room = hardware.memory - weights - overhead - step - config.page_size * token_bytes  # the scratch page
    else:
        # A host hands out memory as it is used, so the largest step, which may never come, does not stop a start.
        overhead = _CPU_PROCESS_BYTES
        room = hardware.memory - weights - overhead
    return RankPlan(rank, weights, peaks, step, image_cache, overhead, token_bytes, room - image_cache)


def storage(spec: ModelSpec, hardware: Hardware) -> Storage:
    matrix_itemsize = spec.stored_itemsize if hardware.native else hardware.itemsize
    return Storage(hardware.itemsize, matrix_itemsize, hardware.copies_tied_head)


def fullest_rank(config: EngineConfig, spec: ModelSpec, hardware: Hardware) -> RankPlan:
    """The rank with room for the fewest tokens, which decides for all."""
    plans = [plan_rank(config, spec, hardware, mine, r) for r, mine in enumerate(plan_shards(spec, config.num_shard))]
    return min(plans, key=lambda plan: plan.room / plan.kv_bytes_per_token)


def fits(config: EngineConfig, spec: ModelSpec, hardware: Hardware) -> bool:
    return fullest_rank(config, spec, hardware).cache_tokens >= config.least_length(spec)


def runtime_bytes(config: EngineConfig) -> int:
    """What CUDA and NCCL hold before any tensor exists."""
    return CUDA_CONTEXT_BYTES + (NCCL_BYTES if config.num_shard > 1 else 0)


def withheld_bytes(config: EngineConfig, card_bytes: int) -> int:
    """What the KV cache must leave free on a card, beyond the largest step."""
    graphs = _GRAPH_BYTES if config.graph_sizes() else 0
    return int(card_bytes * (1 - config.cuda_memory_fraction + _CUDA_MARGIN)) + graphs
