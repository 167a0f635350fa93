"""The GPU tests. Each returns rows of a table, so that they run without pytest."""

from collections.abc import Callable, Iterator
from contextlib import closing
from dataclasses import replace
from pathlib import Path
from typing import get_args

import torch

from deployments.verify import chats
from deployments.verify.judge import Row, ask_engine, judge
from deployments.verify.widened import plain_checkpoint
from engine.checkpoint.codes import CodeKind
from engine.kernels.dtypes import CACHE_DTYPES, select_dtype
from engine.kernels.precision import triton_problem
from engine.kernels.select import CANDIDATES, find_problem, usable_back_ends
from engine.kernels.self_check import Shapes
from engine.local import Chat, Engine, EngineConfig, Options
from engine.runtime import sampler
from engine.runtime.ranks import ThreadRanks
from engine.runtime.runner import Runner

Check = Callable[[], list[Row]]

PUBLISHED = {  # one rank's sizes
    "2B": Shapes(1536, 8960, 12, 2, 128, 16, 80, 256),
    "7B": Shapes(3584, 18944, 28, 4, 128, 16, 80, 256),
    "72B on 8": Shapes(8192, 3712, 8, 1, 128, 2, 80, 256),
}
MIXED = [*(chat for group in chats.AGREEMENT.values() for chat in group), chats.ONE_IMAGE_TWICE, *chats.EXCLAMATIONS]


def all_checks(folder: Path, device: str) -> Iterator[tuple[str, Check]]:
    """`folder` holds a small checkpoint with the 7B's head layout."""
    base = EngineConfig(
        str(folder),
        device="cuda" if device == "cuda" else "cpu",
        max_total_tokens=4096,
        max_batch_total_tokens=65536,
        max_batch_prefill_tokens=100,  # cuts inside images
        max_batch_size=12,
    )
    dtype = select_dtype("auto", torch.device(device))
    back_ends = sorted(usable_back_ends(torch.device(device), dtype))
    for name in back_ends:
        yield f"{name} kernels", lambda name=name: _kernels(name, torch.device(device), dtype)  # type: ignore[misc]

    if device == "cuda":
        yield "Quantized products", lambda: _packed_products(torch.device(device), dtype)

    ranks = "NCCL" if torch.cuda.device_count() > 1 else "gloo"
    setups = {
        "Default settings": (base, MIXED),
        "No graphs": (replace(base, cuda_graphs=(0,)), MIXED),
        "float32": (replace(base, dtype="float32"), MIXED),
        "float16": (replace(base, dtype="float16"), MIXED),
        "FP8 weights": (replace(base, quantize="fp8"), MIXED),
        "FP8 cache": (replace(base, kv_cache_dtype="fp8"), MIXED),
        "Preemption": (
            replace(base, max_total_tokens=1024, max_batch_total_tokens=1024, prefix_caching=False),
            [chats.digits(190)] * 6,
        ),
        f"Two ranks over {ranks}": (replace(base, num_shard=2), MIXED),
    }
    for name in back_ends:
        setups[f"--attention-backend {name}"] = replace(base, attention_backend=name), MIXED  # type: ignore[arg-type]
    if device == "cuda":
        long = replace(base, max_total_tokens=40960, max_batch_prefill_tokens=4096)
        setups["40,000 tokens"] = long, [chats.digits(40_000)]
        yield "No waiting in a decode step", lambda: _no_waiting(base)
    for name, (config, group) in setups.items():
        yield name, lambda name=name, config=config, group=group: _agreement(name, config, group)  # type: ignore[misc]


def only_runner(engine: Engine) -> Runner:
    assert isinstance(engine.ranks, ThreadRanks)
    return engine.ranks.runners[0]


def _kernels(name: str, device: torch.device, dtype: torch.dtype) -> list[Row]:
    roles = [role for role, candidates in CANDIDATES.items() if name in candidates]
    problems = [
        f"{role}, {model}: {problem}"
        for model, shapes in PUBLISHED.items()
        for role in roles
        if (problem := find_problem(role, name, shapes, device, dtype))
    ]
    return [Row(f"{name} kernels", "FAIL" if problems else "pass", problems[0] if problems else ", ".join(roles))]


def _packed_products(device: torch.device, dtype: torch.dtype) -> list[Row]:
    problems = [f"{kind}: {problem}" for kind in get_args(CodeKind) if (problem := triton_problem(kind, device, dtype))]
    return [Row("Quantized products", "FAIL" if problems else "pass", "; ".join(problems))]


def _agreement(name: str, config: EngineConfig, group: list[Chat]) -> list[Row]:
    with closing(Engine(config)) as engine:
        answers = ask_engine(engine, group)
        in_use = engine.ranks.in_use
        note = f"{in_use.kernels}; graphs {in_use.graph_sizes or 'off'}"
        if in_use.fell_back:
            return [Row(name, "FAIL", f"it fell back to {note}")]
        if name == "Preemption" and not engine.scheduler.preemptions:
            return [Row(name, "FAIL", "nothing was preempted")]
    dtype, cache_dtype = (
        select_dtype(config.dtype, torch.device(config.device)),
        CACHE_DTYPES.get(config.kv_cache_dtype),
    )
    with plain_checkpoint(config, dtype) as folder:
        rows = judge({name: answers}, folder, config.read_spec(), dtype, config.device, cache_dtype)
    return [replace(row, note=row.note or note) for row in rows]


def _no_waiting(config: EngineConfig) -> list[Row]:
    """torch raises at any wait for the device, except while the sampled tokens are read."""
    download, reads = sampler.download, []

    def allowed_download(tensor: torch.Tensor) -> list[object]:
        torch.cuda.set_sync_debug_mode("default")
        reads.append(tensor)
        return download(tensor)

    costly = Options(max_tokens=9, temperature=1, top_p=0.9, repetition_penalty=1.1, logprobs=True, top_logprobs=3)
    with closing(Engine(config)) as engine:
        for options in (costly, Options(max_tokens=9, temperature=0, logit_bias={1: 1}, frequency_penalty=1)):
            engine.add(engine.request([{"role": "system", "content": "Hi"}], replace(options, ignore_eos=True)))
        engine.step()
        sampler.download = allowed_download
        try:
            for _ in range(4):
                torch.cuda.set_sync_debug_mode("error")
                engine.step()
        finally:
            torch.cuda.set_sync_debug_mode("default")
            sampler.download = download
    return [Row("No waiting in a decode step", "pass" if len(reads) == 4 else "FAIL", f"{len(reads)} reads in 4 steps")]
