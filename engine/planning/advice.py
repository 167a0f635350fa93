"""Suggests the smallest changes that would make a setup fit in memory."""

from bisect import bisect_left
from collections.abc import Callable
from dataclasses import replace

from engine.checkpoint.quant.config import AT_LOAD
from engine.checkpoint.spec import ModelSpec
from engine.config import EngineConfig
from engine.errors import DoesNotFit
from engine.planning.fit import GIB, Hardware, fits, fullest_rank

_LEAST_USEFUL_TOKENS = 256  # of an image, or of a step
_LONGEST_SEARCHED = 2**24


def require_fit(config: EngineConfig, spec: ModelSpec, hardware: Hardware) -> None:
    if not fits(config, spec, hardware):
        raise DoesNotFit(" ".join([shortfall(config, spec, hardware), *changes(config, spec, hardware)]))


def shortfall(config: EngineConfig, spec: ModelSpec, hardware: Hardware) -> str:
    plan, length = fullest_rank(config, spec, hardware), config.least_length(spec)
    needed = hardware.memory - plan.room + length * plan.kv_bytes_per_token
    taken = f", of which other programs hold {hardware.taken / GIB:.1f}" if hardware.taken > GIB // 10 else ""
    return (
        f"It does not fit: with a request of {length} tokens, the fullest of {config.num_shard} shard(s) needs "
        f"{needed / GIB:.1f} GiB{taken}, and has {hardware.memory / GIB:.1f}."
    )


def changes(config: EngineConfig, spec: ModelSpec, hardware: Hardware) -> list[str]:
    """Returns suggestions as sentences. Each one is enough on its own."""
    found = []
    if hardware.gpu:  # the server measures for itself, so suggest nothing that only just fits
        hardware = replace(hardware, taken=hardware.taken + hardware.memory // 100)
    more_shards = range(config.num_shard + 1, spec.text.num_heads + 1) if hardware.gpu else ()
    if shards := next((n for n in more_shards if fits(replace(config, num_shard=n), spec, hardware)), None):
        found.append(f"It fits on more GPUs: --num-shard {shards}.")
    if smaller := _smaller_steps(config, spec, hardware):
        found.append(f"It fits with smaller images and steps: {smaller}.")
    if (longest := longest_context(config, spec, hardware)) >= _LEAST_USEFUL_TOKENS:
        lower_input = f" --max-input-tokens {longest - 1}" if config.max_input_tokens else ""
        found.append(f"It fits with a shorter context: --max-total-tokens {longest}{lower_input}.")
    batch = _highest(1, config.max_batch_size, lambda n: fits(replace(config, max_batch_size=n), spec, hardware))
    if batch:
        found.append(f"It fits with fewer requests at once: --max-batch-size {batch}.")
    most = config.max_recurrent_states or 0
    if states := _highest(1, most, lambda n: fits(replace(config, max_recurrent_states=n), spec, hardware)):
        found.append(f"It fits with fewer recurrent states: --max-recurrent-states {states}.")
    if slots := _highest(1, config.lora_slots, lambda n: fits(replace(config, max_loras=n), spec, hardware)):
        found.append(f"It fits with fewer adapters at once: --max-loras {slots}.")
    if fits(replace(config, max_cached_image_tokens=0), spec, hardware):
        found.append("It fits without the cache of encoded images: --max-cached-image-tokens 0.")
    if hardware.gpu and fits(replace(config, cuda_memory_fraction=1), spec, hardware):
        found.append("It fits on the whole card: --cuda-memory-fraction 1.")
    in_16_bits = replace(hardware, itemsize=2, native=False)
    if hardware.itemsize > 2 and config.quantize != "int8" and fits(config, spec, in_16_bits):
        found.append(f"It fits in 16 bits: --dtype {'auto' if hardware.gpu else 'bfloat16'}.")
    for name in () if spec.quantization else ("fp8", "bitsandbytes-nf4"):  # the first loses less
        if fits(config, replace(spec, quantization=AT_LOAD[name]), hardware):
            found.append(f"It fits with {AT_LOAD[name].bits}-bit weights: --quantize {name}.")
            break
    if spec.text.qk_norm and fits(replace(config, kv_cache_dtype="fp8"), spec, hardware):
        found.append("It fits with a narrower cache: --kv-cache-dtype fp8.")
    return found or ["No one change is enough. It needs more memory for each shard, or a smaller model."]


def longest_context(config: EngineConfig, spec: ModelSpec, hardware: Hardware) -> int:
    """The highest --max-total-tokens that memory allows, or 0. A shorter context also bounds the largest image."""
    free = replace(config, max_input_tokens=None, max_batch_total_tokens=None)
    return _highest(2, _LONGEST_SEARCHED, lambda n: fits(replace(free, max_total_tokens=n), spec, hardware))


def _smaller_steps(config: EngineConfig, spec: ModelSpec, hardware: Hardware) -> str | None:
    """Images share the prefill budget, so a pixel limit below the budget helps only if the budget falls too."""
    token_pixels, budget = spec.vision.token_side**2, config.max_batch_prefill_tokens

    def fits_with(tokens: int) -> bool:
        vision = spec.vision.within(tokens * token_pixels)
        return fits(
            replace(config, max_batch_prefill_tokens=min(budget, tokens)), replace(spec, vision=vision), hardware
        )

    tokens = _highest(_LEAST_USEFUL_TOKENS, max(budget, spec.vision.largest_area // token_pixels), fits_with)
    smaller_images = tokens * token_pixels < spec.vision.largest_area and not spec.language_model_only
    flags = [f"--max-pixels {tokens * token_pixels}"] if smaller_images else []
    flags += [f"--max-batch-prefill-tokens {tokens}"] if tokens < budget else []
    return " ".join(flags) if tokens else None


def _highest(low: int, high: int, holds: Callable[[int], bool]) -> int:
    """The highest value from `low` to `high` that `holds`, or 0 if none. It must hold for all lower values too."""
    count = bisect_left(range(low, high + 1), True, key=lambda value: not holds(value))
    return low + count - 1 if count else 0
