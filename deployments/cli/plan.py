"""`qwen2vl plan` says whether a model fits. It reads no weights, and assumes a GPU and 16 bits on any host."""

import argparse
import json
import re
import sys
from typing import Any

from deployments.settings import Settings
from deployments.settings.definition import to_engine_config
from engine.errors import SetupError
from engine.media.base import token_grid
from engine.parallel.plan import plan_shards
from engine.planning import advice, sizes
from engine.planning.fit import GIB, Hardware, fits, fullest_rank, storage
from engine.planning.weights import rank_bytes
from engine.types import pages_for

MIB = 2**20
# These are the sizes that nvidia-smi reports. Error correction makes some smaller than the advertised size.
CARDS_MIB = {
    "T4": 15360,
    "V100-16GB": 16384,
    "V100-32GB": 32768,
    "L4": 23034,
    "A10": 23028,
    "A10G": 23028,
    "RTX3090": 24576,
    "RTX4090": 24564,
    "RTX5090": 32607,
    "A100-40GB": 40960,
    "A40": 46068,
    "L40": 46068,
    "L40S": 46068,
    "A6000": 49140,
    "A100-80GB": 81920,
    "H100": 81559,
    "H200": 143771,
}
_V100_WARNING = "torch's default wheel does not support the V100. It needs a build of torch for sm_70."
_UNITS = {"gib": GIB, "gi": GIB, "g": GIB, "": GIB, "gb": 10**9, "mib": MIB, "mi": MIB, "mb": 10**6}


def add_arguments(parser: argparse.ArgumentParser) -> None:
    offered = [name for name in CARDS_MIB if not name.startswith("V100")]
    card = parser.add_mutually_exclusive_group(required=True)
    card.add_argument("--gpu", type=card_bytes, metavar="CARD", dest="memory", help=f"One of {', '.join(offered)}.")
    card.add_argument("--gpu-memory", type=size_bytes, metavar="SIZE", dest="memory", help="Per GPU, such as 24GiB.")
    parser.add_argument("--json", action="store_true", help="Print JSON in place of the table.")


def card_bytes(name: str) -> int:
    def plain(text: str) -> str:
        return re.sub(r"NVIDIA|GEFORCE|TESLA|RTX|GB?$|[^A-Z0-9]", "", text.upper().strip())

    for card, mib in CARDS_MIB.items():
        if plain(card) == plain(name):
            if card.startswith("V100"):
                print(_V100_WARNING, file=sys.stderr)
            return mib * MIB
    choices = [card for card in CARDS_MIB if plain(card).startswith(plain(name))] or CARDS_MIB
    raise argparse.ArgumentTypeError(f"{name!r} is not one of {', '.join(choices)}; or give --gpu-memory")


def size_bytes(text: str) -> int:
    match = re.fullmatch(r"(\d+(?:\.\d+)?) *([a-z]*)", text.strip().lower())
    if not match or match[2] not in _UNITS or (not match[2] and float(match[1]) > 1024):
        raise argparse.ArgumentTypeError(f"{text!r} is not a size such as 24GiB or 23034MiB")
    return int(float(match[1]) * _UNITS[match[2]])


def make_plan(settings: Settings, memory: int) -> dict[str, Any]:
    if settings.device == "cpu":
        raise SetupError("`plan` plans for GPUs. On a CPU, `qwen2vl serve` checks the host's memory as it starts.")
    if settings.quantize == "int8":
        raise SetupError("`plan` plans for GPUs, and --quantize int8 is for CPUs.")
    config = to_engine_config(settings, "cuda", settings.num_shard or 1)
    spec, hardware = config.read_spec(), Hardware(True, memory, itemsize=4 if settings.dtype == "float32" else 2)
    rank, fitting = fullest_rank(config, spec, hardware), fits(config, spec, hardware)
    cache_tokens = min(rank.cache_tokens, config.max_batch_total_tokens or rank.cache_tokens)
    limits = config.limits(spec, cache_tokens, num_states=rank.num_states) if fitting else None
    length = limits.max_total_tokens if limits else config.least_length(spec)
    rows, columns = token_grid(1080, 1920, spec.vision)
    if limits:
        config.warn_about(limits, spec)
    batch_size = config.batch_size_with(rank.num_states)
    pages = pages_for(cache_tokens, config.page_size) if fitting else 0
    full_length = pages // pages_for(length, config.page_size)
    takes_images = fitting and not spec.language_model_only
    return {
        "fits": fitting,
        "model_id": config.model_id,
        "num_shard": config.num_shard,
        "gpu_memory_bytes": memory,
        "weight_bytes": rank_bytes(spec, plan_shards(spec, 1)[0], 0, storage(spec, hardware)),
        "kv_bytes_per_token": sizes.kv_bytes_per_token(
            spec, plan_shards(spec, 1)[0], config.cache_itemsize(hardware.itemsize)
        ),
        "bytes_per_state": sizes.bytes_per_state(spec, plan_shards(spec, 1)[0]),
        "fullest_rank": {
            "rank": rank.rank,
            "weight_bytes": rank.weights,
            "vision_peak_bytes": rank.peaks.vision,
            "prefill_peak_bytes": rank.peaks.prefill,
            "sampling_peak_bytes": rank.peaks.sampling,
            "step_bytes": rank.step,
            "image_cache_bytes": rank.image_cache,
            "overhead_bytes": rank.overhead,
            "kv_bytes_per_token": rank.kv_bytes_per_token,
            "kv_cache_bytes": cache_tokens * rank.kv_bytes_per_token,
            "bytes_per_state": rank.bytes_per_state,
            "state_bytes": rank.states,
        },
        "largest_step": sizes.largest_step(config, spec)._asdict(),
        "kv_cache_tokens": cache_tokens,
        "recurrent_states": rank.num_states,
        "max_batch_size": batch_size,
        "max_total_tokens": length,
        "trained_length": spec.text.trained_length,
        "longest_context": advice.longest_context(config, spec, hardware),
        "full_length_requests": min(full_length, batch_size) if rank.num_states else full_length,
        "tokens_per_1080p_image": rows * columns,
        "images_1080p": cache_tokens // (rows * columns + 2) if takes_images else 0,  # with its two markers
        "problem": None if fitting else advice.shortfall(config, spec, hardware),
        "advice": [] if fitting else advice.changes(config, spec, hardware),
    }


def report(plan: dict[str, Any], as_json: bool) -> str:
    if as_json:
        return json.dumps(plan, indent=2)
    rank, step = plan["fullest_rank"], plan["largest_step"]
    rows = [
        ("Weights", rank["weight_bytes"], f"the whole model has {plan['weight_bytes'] / GIB:.2f}"),
        ("Largest step", rank["step_bytes"], "the highest of these, and one image's features"),
        ("  vision peak", rank["vision_peak_bytes"], f"{step['image_tokens']:,} image tokens"),
        ("  prefill peak", rank["prefill_peak_bytes"], f"{step['prefill_tokens']:,} prompt tokens"),
        ("  sampling peak", rank["sampling_peak_bytes"], f"{step['sequences']:,} sequences"),
        ("Image cache", rank["image_cache_bytes"], "--max-cached-image-tokens"),
        ("CUDA, graphs, margin", rank["overhead_bytes"], "allowances"),
        ("KV cache", rank["kv_cache_bytes"], f"{plan['kv_cache_tokens']:,} tokens"),
    ]
    if states := plan["recurrent_states"]:
        each, running = rank["bytes_per_state"] / MIB, plan["max_batch_size"]
        note = f"{states:,} of {each:.1f} MiB: up to {running:,} running requests, and snapshots in the rest"
        rows.append(("Recurrent states", rank["state_bytes"], note))
    card, length = plan["gpu_memory_bytes"] / GIB, plan["max_total_tokens"]
    lines = [
        f"{plan['model_id']} on {plan['num_shard']} GPU(s) of {card:.2f} GiB",
        "",
        f"{'Fullest rank':22}{'GiB':>7}",
        *(f"{name:22}{size / GIB:7.2f}  {note}" for name, size, note in rows),
        "",
        f"Longest context: {plan['longest_context']:,} tokens (trained on {plan['trained_length']:,})",
        f"Requests of {length:,} tokens at once: {plan['full_length_requests']:,}",
        f"1080p images in the cache at once: {plan['images_1080p']:,} ({plan['tokens_per_1080p_image']:,} tokens each)",
        "",
        f"It fits, with requests of up to {length:,} tokens." if plan["fits"] else plan["problem"],
        *(f"- {change}" for change in plan["advice"]),
    ]
    return "\n".join(lines)
