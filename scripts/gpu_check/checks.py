"""The checks. Each returns rows of a table, so that they run without pytest."""

import os
import tempfile
from collections.abc import Callable
from contextlib import ExitStack, closing
from dataclasses import replace
from functools import partial
from pathlib import Path
from typing import Any, get_args

import torch

from deployments.cli.verify import chats
from deployments.cli.verify.judge import Row, ask_engine, judge
from deployments.cli.verify.widened import plain_checkpoint
from engine.checkpoint.quant.weight import QuantType
from engine.kernels.dtypes import CACHE_DTYPES, select_dtype
from engine.kernels.select import CANDIDATES, DELTA_ROLES, TRITON, find_problem, usable_back_ends
from engine.kernels.self_check import DeltaShapes, Shapes, attempt, check_experts
from engine.kernels.triton import layers
from engine.local import Engine, EngineConfig, Messages, Options
from scripts.gpu_check import checkpoints, delta, watching
from scripts.models.standin_families import FAMILIES, write_family

Check = Callable[[], list[Row]]

PUBLISHED = {  # one rank's sizes
    "2B": Shapes(1536, 8960, 12, 2, 128, 16, 80, 64),
    "7B": Shapes(3584, 18944, 28, 4, 128, 16, 80, 64),
    "72B on 8": Shapes(8192, 3712, 8, 1, 128, 2, 80, 64),
    "30B-A3B": Shapes(2048, 6144, 32, 4, 128, 16, 72, 64),
}
PUBLISHED_3_5 = {
    "0.8B": Shapes(1024, 3584, 8, 2, 256, 12, 64, 64, None, 64, DeltaShapes(16, 16, 128, 128)),
    "27B": Shapes(5120, 17408, 24, 4, 256, 16, 72, 64, None, 64, DeltaShapes(16, 48, 128, 128)),
    "35B-A3B": Shapes(2048, 512, 16, 2, 256, 16, 72, 64, None, 64, DeltaShapes(16, 32, 128, 128)),
    "397B on 8": Shapes(4096, 128, 4, 1, 256, 2, 72, 64, None, 64, DeltaShapes(2, 8, 128, 128)),
}
REAL_HEADS = {  # Qwen3.5's, for its stand-in
    **{"head_dim": 256, "linear_key_head_dim": 128, "linear_value_head_dim": 128, "linear_num_value_heads": 9},
    "rope_parameters": {
        **{"rope_type": "default", "rope_theta": 100.0},
        **{"mrope_section": [11, 11, 10], "partial_rotary_factor": 0.25},
    },
}
MIXED = [*(chat for group in chats.AGREEMENT.values() for chat in group), chats.ONE_IMAGE_TWICE, *chats.EXCLAMATIONS]
ALONE = ("A cache that fills the card", "Qwen3.5, a pool of 9 GiB")


def all_checks(folder: Path, device: str, photo: bytes | None = None) -> dict[str, Check]:
    """`folder` holds the stand-ins `tiny`, and `gpu`, which has the 7B's heads. The slowest checks come first."""
    base = EngineConfig(
        str(folder / "gpu"),
        device="cuda" if device == "cuda" else "cpu",
        max_total_tokens=2048,
        max_batch_total_tokens=65536,
        max_batch_prefill_tokens=100,  # so that chunks end inside images
        max_batch_size=12,
    )
    dtype, ranks = select_dtype("auto", torch.device(device)), "NCCL" if torch.cuda.device_count() > 1 else "gloo"
    long = replace(base, max_batch_prefill_tokens=1024)  # so that quantized weights also go through cuBLAS
    full = replace(base, max_total_tokens=1024, max_batch_total_tokens=1024, prefix_caching=False)
    picture = chats.user(photo or chats.picture(1280, 720, seed=3), "Describe this picture.")
    hybrid = partial(_qwen3_5, folder / "tiny")
    checks: dict[str, Callable[[str], list[Row]]] = {
        f"Two ranks over {ranks}": partial(_agreement, replace(base, num_shard=2)),
        f"Qwen3.5 on two ranks over {ranks}": partial(hybrid, replace(base, num_shard=2, speculate=2)),
        "Qwen3.5 with its MTP head": partial(hybrid, replace(base, speculate=3)),
        "Qwen3.5 with n-grams, in float32": partial(
            hybrid, replace(base, speculate=3, speculative_method="ngram", dtype="float32")
        ),
        "Qwen3.5 in float16": partial(hybrid, replace(long, dtype="float16")),
        "Qwen3.5 in FP8": partial(hybrid, replace(long, quantize="fp8", kv_cache_dtype="fp8")),
        **{name: partial(_quantized, long) for name in checkpoints.FORMATS},
        "FP8 at load": partial(_agreement, replace(long, quantize="fp8")),
        **{family: partial(_family, base, folder / "tiny", family) for family in FAMILIES},
        "Experts in float32": partial(_family, replace(base, dtype="float32"), folder / "tiny", "qwen3_vl_moe"),
        "Experts in FP8": partial(_family, replace(base, quantize="fp8"), folder / "tiny", "qwen3_vl_moe"),
        "Default settings": partial(_agreement, base),
        "No graphs": partial(_agreement, replace(base, cuda_graphs=(0,))),
        "float32": partial(_agreement, replace(base, dtype="float32")),
        "float16": partial(_agreement, replace(base, dtype="float16")),
        "FP8 cache": partial(_agreement, replace(base, kv_cache_dtype="fp8")),
        "An adapter": partial(_adapter, base),
        "Speculation": partial(_agreement, replace(base, speculate=3)),
        "Preemption": partial(_agreement, full, group=[chats.digits(190)] * 6),
        "A photograph" if photo else "A large picture": partial(
            _agreement, replace(long, max_pixels=10**6), group=[picture]
        ),
        "Seeds": partial(_seeds, replace(base, model_id=str(folder / "tiny"), dtype="float32")),
    }
    for name in sorted(usable_back_ends(torch.device(device), dtype)):
        checks[f"{name} kernels"] = partial(_kernels, PUBLISHED, name, device, dtype)
        checks[f"Qwen3.5's {name} kernels"] = partial(_kernels, PUBLISHED_3_5, name, device, dtype)
        if name not in (TRITON, "native"):  # those are the defaults
            checks[f"--attention-backend {name}"] = partial(_agreement, replace(base, attention_backend=name))  # type: ignore[arg-type]
    if device == "cuda":
        checks = {
            "Tuned kernels": partial(_tuned, partial(_agreement, replace(long, quantize="fp8")), folder / "tuning"),
            "Qwen3.5, tuned": partial(_tuned, partial(hybrid, long), folder / "tuning"),
        } | checks
        checks["Qwen3.5's experts"] = partial(_many_experts, dtype)
        checks[ALONE[1]] = partial(_last_slots, dtype)
        checks["Quantized experts"] = partial(_quantized_experts, dtype)
        longest = replace(base, max_total_tokens=40960, max_batch_prefill_tokens=4096, max_pixels=10**6)
        checks["40,000 tokens"] = partial(_agreement, longest, group=[chats.digits(40_000), *MIXED[:3]])
        checks[ALONE[0]] = partial(_agreement, replace(base, max_batch_total_tokens=None), last_pages=True)
        if torch.cuda.get_device_capability() >= (8, 9):
            checks["FP8 activations"] = partial(_agreement, replace(long, quantize="fp8", fp8_activations=True))
    return {name: partial(_untuned, check, name) for name, check in checks.items()}


def _kernels(models: dict[str, Shapes], back_end: str, device_name: str, dtype: torch.dtype, name: str) -> list[Row]:
    device = torch.device(device_name)
    roles = [
        role for role, names in CANDIDATES.items() if back_end in usable_back_ends(device, dtype, role) & set(names)
    ]
    problems = [
        f"{role}, {model}: {problem}"
        for model, shapes in models.items()
        for role in roles
        if (shapes.delta or role not in DELTA_ROLES)
        and (problem := find_problem(role, back_end, shapes, device, dtype))
    ]
    return [
        Row(name, "FAIL" if problems else "pass", problems[0] if problems else f"at the sizes of {', '.join(models)}")
    ]


def _quantized_experts(dtype: torch.dtype, name: str) -> list[Row]:
    problems = {kind: layers.experts_problem(kind, torch.device("cuda"), dtype) for kind in get_args(QuantType)}
    failed = "; ".join(f"{kind}: {problem}" for kind, problem in problems.items() if problem)
    return [Row(name, "FAIL" if failed else "pass", failed or ", ".join(problems))]


def _many_experts(dtype: torch.dtype, name: str) -> list[Row]:
    device = torch.device("cuda")
    check = partial(check_experts, partial(layers.experts, device, dtype), None, device, dtype)
    problem = attempt(partial(check, 256, 8)) or attempt(partial(check, 512, 10))
    return [Row(name, "FAIL" if problem else "pass", problem or "8 of 256, and 10 of 512")]


def _last_slots(dtype: torch.dtype, name: str) -> list[Row]:
    problem = attempt(partial(delta.check_last_slots, PUBLISHED_3_5["27B"], torch.device("cuda"), dtype, 3000))
    return [Row(name, "FAIL" if problem else "pass", problem or "in slots whose offsets do not fit in 32 bits")]


def _quantized(config: EngineConfig, name: str) -> list[Row]:
    with tempfile.TemporaryDirectory() as temporary:
        checkpoints.write_quantized(Path(config.model_id), Path(temporary, "model"), name)
        return _agreement(replace(config, model_id=f"{temporary}/model"), name)


def _tuned(check: Callable[[str], list[Row]], folder: Path, name: str) -> list[Row]:
    """The checks share the card, which spoils the timings. So only these tune, and their choices are not kept."""
    os.environ.update(QWEN2VL_TUNING="1", XDG_CACHE_HOME=str(folder))
    return check(name)


def _family(config: EngineConfig, tiny: Path, family: str, name: str) -> list[Row]:
    with tempfile.TemporaryDirectory() as temporary:
        write_family(family, Path(temporary), tiny)
        return _agreement(replace(config, model_id=temporary), name)


def _qwen3_5(tiny: Path, config: EngineConfig, name: str) -> list[Row]:
    with tempfile.TemporaryDirectory() as temporary:
        write_family("qwen3_5", Path(temporary), tiny, **REAL_HEADS)
        return _agreement(replace(config, model_id=temporary), name, twice=True)


def _adapter(config: EngineConfig, name: str) -> list[Row]:
    with tempfile.TemporaryDirectory() as temporary:
        adapter, merged = Path(temporary, "adapter"), Path(temporary, "merged")
        checkpoints.write_adapter(Path(config.model_id), adapter, merged)
        loaded = replace(config, lora_adapters=(f"a={adapter}",))
        adapted = _agreement(loaded, name, same_as=replace(config, model_id=str(merged)), adapter_id="a")
        return adapted + _agreement(loaded, "The base model beside it")


def _agreement(
    config: EngineConfig,
    name: str,
    group: list[Messages] = MIXED,
    same_as: EngineConfig | None = None,
    last_pages: bool = False,
    twice: bool = False,
    **options: Any,
) -> list[Row]:
    """On one card with Triton, the engine must also neither compile nor wait for the card while it answers.

    If the group is asked `twice`, the second answers start from the prefix cache.
    """
    with closing(Engine(config)) as engine, ExitStack() as stack:
        in_use, limits, compiled = engine.ranks.in_use, engine.limits, []
        if last_pages:  # whose offsets do not fit in 32 bits
            engine.scheduler.pool.take([], (limits.num_pages - 200) * limits.page_size)
        if (
            config.device == "cuda"
            and config.num_shard == 1
            and in_use.graph_sizes
            and "torch for" not in in_use.kernels
        ):
            compiled = stack.enter_context(watching.compilations())
            stack.enter_context(watching.no_waiting())
        answers = [answer for _ in range(1 + twice) for answer in ask_engine(engine, group, **options)]
        if in_use.fell_back:
            return [Row(name, "FAIL", f"it fell back, to {in_use.kernels}; graphs {in_use.graph_sizes or 'off'}")]
        if compiled:
            return [Row(name, "FAIL", f"it compiled {', '.join(compiled)} after its warm-up")]
        if name == "Preemption" and not engine.scheduler.preemptions:
            return [Row(name, "FAIL", "nothing was preempted")]
        if twice and not engine.scheduler.counts.cached_tokens:
            return [Row(name, "FAIL", "no request started from a snapshot")]
        if twice and config.speculate and not engine.scheduler.counts.drafted_tokens:
            return [Row(name, "FAIL", "nothing was drafted")]
    dtype, config = select_dtype(config.dtype, torch.device(config.device)), same_as or config
    with plain_checkpoint(config, dtype) as folder:
        cache_dtype, spec = CACHE_DTYPES.get(config.kv_cache_dtype), config.read_spec()
        rows = judge({name: answers}, folder, spec, dtype, config.device, cache_dtype, config.fp8_activations)
    return [replace(row, note=row.note or f"graphs {'on' if in_use.graph_sizes else 'off'}") for row in rows]


def _seeds(config: EngineConfig, name: str) -> list[Row]:
    """Compare seeded answers, using every sampling parameter, with those of plain torch on the CPU."""
    rules: list[dict[str, Any]] = [
        *({}, {"top_p": 0.9}, {"top_k": 20}, {"top_k": 30, "top_p": 0.8, "logit_bias": {40: 3.0}}),
        *({"repetition_penalty": 1.3}, {"presence_penalty": 0.5, "frequency_penalty": 0.7}),
    ]
    answers = []
    for each in (config, replace(config, device="cpu", attention_backend="torch")):
        with closing(Engine(each)) as engine:
            options = [
                Options(max_tokens=40, temperature=1.1, seed=i, ignore_eos=True, **r) for i, r in enumerate(rules)
            ]
            answers.append([answer.token_ids for answer in engine.generate(list(map(engine.request, MIXED, options)))])
    same = sum(ours == theirs for ours, theirs in zip(*answers, strict=True))
    return [Row(name, "pass" if same == len(rules) else "FAIL", f"{same} of {len(rules)} answers equal the CPU's")]


def _untuned(check: Callable[[str], list[Row]], name: str) -> list[Row]:
    os.environ["QWEN2VL_TUNING"] = "0"
    return check(name)
