"""Dividing a rank's memory between weights, the largest step, the KV cache and the recurrent states."""

import sys
from dataclasses import dataclass, replace

from engine.checkpoint.layout import VISION
from engine.checkpoint.spec import ModelSpec
from engine.config import EngineConfig
from engine.parallel.plan import Slice, plan_shards
from engine.planning import sizes
from engine.planning.weights import Storage, lora_slot_bytes, picture_embedding_bytes, rank_bytes

GIB = 2**30

# These are estimates. On a GPU the server replaces the first two by measuring the free memory.
CUDA_CONTEXT_BYTES = GIB // 2
NCCL_BYTES = GIB // 2
_GRAPH_BYTES = GIB // 2
_CUDA_MARGIN = 0.05  # of the card: fragmentation, and libraries' workspaces
_VISION_COPY_SHARE = 0.1  # the largest share of the KV cache's memory that a copy of the vision encoder may take
_CPU_PROCESS_BYTES = GIB // 2  # Python, torch and Ray
_CPU_STATE_BYTES = 2 * GIB  # the default for one model copy's recurrent states, since it may share its host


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
    step: int  # the largest peak, plus the features of an image whose prompt is still being prefilled
    image_cache: int
    overhead: int
    kv_bytes_per_token: int
    bytes_per_state: int
    room: int  # what is left for the cache's pages; negative if even the rest does not fit
    num_states: int = 0  # for running sequences, draft tokens and snapshots
    vision_copy: int = 0  # the part of the weights that is a whole copy of the vision encoder

    @property
    def states(self) -> int:
        return self.num_states * self.bytes_per_state

    def with_states(self, count: int) -> "RankPlan":
        return replace(self, num_states=count, room=self.room + self.states - count * self.bytes_per_state)

    @property
    def cache_tokens(self) -> int:
        return max(0, self.room // self.kv_bytes_per_token)


def plan_rank(config: EngineConfig, spec: ModelSpec, hardware: Hardware, shard: Slice, rank: int) -> RankPlan:
    size, largest, stored = hardware.itemsize, sizes.largest_step(config, spec), storage(spec, hardware)
    summed = 0 if spec.language_model_only else picture_embedding_bytes(spec.vision, size)
    slots = (config.lora_slots * config.max_lora_rank, size, hardware.gpu, hardware.native)
    weights = rank_bytes(spec, shard, rank, stored) + summed + lora_slot_bytes(spec, shard, *slots)
    peaks = sizes.step_peaks(spec, shard, rank, largest, size, hardware.gpu)
    step = max(peaks) + sizes.feature_bytes(spec, largest, size)
    token_bytes = sizes.kv_bytes_per_token(spec, shard, config.cache_itemsize(size))
    image_cache, state = sizes.image_cache_bytes(config, spec, size), sizes.bytes_per_state(spec, shard)
    if not hardware.gpu:
        # A host commits memory only on use, so the largest step, which may never come, does not prevent a start.
        room = hardware.memory - weights - _CPU_PROCESS_BYTES - image_cache
        plan = RankPlan(rank, weights, peaks, step, image_cache, _CPU_PROCESS_BYTES, token_bytes, state, room)
        return with_states_that_fit(config, spec, plan, _CPU_STATE_BYTES // config.num_shard)

    overhead = runtime_bytes(config) + withheld_bytes(config, hardware.memory) + hardware.taken
    overhead += sizes.table_bytes(config, spec)
    room = hardware.memory - weights - overhead - step - image_cache - config.page_size * token_bytes
    plan = RankPlan(rank, weights, peaks, step, image_cache, overhead, token_bytes, state, room)
    plan = with_states_that_fit(config, spec, plan)
    [whole], copy = plan_shards(spec, 1), 0
    if config.num_shard > 1:
        copy = rank_bytes(spec, whole, 0, stored, VISION) + summed + lora_slot_bytes(spec, whole, *slots, VISION)
    if copy > _VISION_COPY_SHARE * plan.room or plan.room - copy < config.wanted_length(spec) * token_bytes:
        return plan
    return replace(plan, weights=weights + copy, room=plan.room - copy, vision_copy=copy)


def with_states_that_fit(
    config: EngineConfig, spec: ModelSpec, plan: RankPlan, most_bytes: int = sys.maxsize
) -> RankPlan:
    """Divide the room of a plan that has no states yet.

    Unless the user chose their number, states take at most half of it, and none that the shortest useful context needs.
    """
    count = config.wanted_states(spec)
    if plan.bytes_per_state and not config.max_recurrent_states:
        beside_context = plan.room - config.least_length(spec) * plan.kv_bytes_per_token
        count = max(1, min(count, min(most_bytes, plan.room // 2, beside_context) // plan.bytes_per_state))
    return plan.with_states(count)


def storage(spec: ModelSpec, hardware: Hardware) -> Storage:
    matrix_itemsize = spec.stored_itemsize if hardware.native else hardware.itemsize
    return Storage(hardware.itemsize, matrix_itemsize, hardware.copies_tied_head, hardware.gpu)


def fullest_rank(config: EngineConfig, spec: ModelSpec, hardware: Hardware) -> RankPlan:
    """The rank with room for the fewest tokens, which sets the limit for all ranks."""
    plans = [plan_rank(config, spec, hardware, shard, r) for r, shard in enumerate(plan_shards(spec, config.num_shard))]
    num_states = min(plan.num_states for plan in plans)
    return min((plan.with_states(num_states) for plan in plans), key=lambda plan: plan.room / plan.kv_bytes_per_token)


def fits(config: EngineConfig, spec: ModelSpec, hardware: Hardware) -> bool:
    return fullest_rank(config, spec, hardware).cache_tokens >= config.least_length(spec)


def runtime_bytes(config: EngineConfig) -> int:
    """What CUDA and NCCL hold before any tensor exists."""
    return CUDA_CONTEXT_BYTES + (NCCL_BYTES if config.num_shard > 1 else 0)


def withheld_bytes(config: EngineConfig, card_bytes: int) -> int:
    """What the KV cache must leave free on a card, beyond the largest step."""
    graphs = _GRAPH_BYTES if config.graph_sizes() else 0
    return int(card_bytes * (1 - config.cuda_memory_fraction + _CUDA_MARGIN)) + graphs
