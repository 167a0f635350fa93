"""A model's speed in this process, as a share of the device's measured ceilings and beside transformers."""

import logging
import random
import time
from collections.abc import Callable
from contextlib import closing
from dataclasses import replace
from pathlib import Path
from statistics import median
from typing import Any
from unittest.mock import patch

import torch
from transformers import AutoModelForImageTextToText

from deployments.cli.verify import chats
from deployments.cli.verify.judge import Row
from deployments.cli.verify.reference import Reference
from engine.core import FinishedStep
from engine.errors import DoesNotFit
from engine.kernels.dtypes import select_dtype
from engine.local import Engine, EngineConfig, Messages, Options
from engine.types import Request
from scripts.gpu_check import ceilings, checkpoints, delta, watching
from scripts.gpu_check.random_weights import RandomWeights

TOKENS = 64
REPEATS = 3
_TOP_P: dict[str, Any] = {"temperature": 1.0, "top_p": 0.9}
_SMALL = chats.user(chats.picture(448, 448, seed=0), "Describe this picture.")


def benchmark(name: str, folder: Path, device: str, baseline: bool, photo: bytes | None) -> list[Row]:
    """Prints the figures. The rows say whether it ran as it should, and not whether it was fast."""
    logging.getLogger("engine").setLevel(logging.INFO)  # the kernels in use, and the measured and predicted peaks
    checkpoints.write_without_weights(name, folder := folder / f"timed-{name}")
    dtype, on_gpu = select_dtype("auto", torch.device(device)), device == "cuda"
    bandwidth, peak = ceilings.memory_bandwidth(device), ceilings.matmul_peak(device, dtype)
    # The same prompts are timed again and again, so nothing may be cached.
    config = EngineConfig(
        str(folder), None, "cuda" if on_gpu else "cpu", prefix_caching=False, max_cached_image_tokens=0
    )
    started = time.perf_counter()
    try:
        engine = Engine(replace(config, **checkpoints.BENCHMARKS[name][2]), RandomWeights)
    except DoesNotFit as error:
        return [Row(name, "not run", str(error).partition(". ")[0])]
    print(f"\n## {name}\n\nCopying moves {bandwidth / 1e9:.0f} GB/s, and products reach {peak / 1e12:.3g} TFLOP/s.")
    print(f"The start took {time.perf_counter() - started:.0f} s.\n\n| Work | ms | Which is |\n| --- | --- | --- |")

    with closing(engine), watching.compilations() as compiled:
        _decoding(engine, ceilings.decode_bytes(engine.spec, dtype.itemsize) / bandwidth, on_gpu)
        _prefill(engine, peak, on_gpu)
        for work, seconds, share in delta.timings(engine, bandwidth, peak):
            _report(work, seconds, f"{share:.0%} of the ceiling")
        whole = _repeated(lambda: _run(engine, _requests(engine, [_SMALL], TOKENS)))
        _report(f"A 448x448 picture and {TOKENS} tokens", whole)
        if on_gpu:
            _under_load(engine, photo)
            _largest_step(engine)
    if baseline and not (engine.spec.quantization or engine.spec.text.experts):
        theirs = _transformers_seconds(folder, dtype, device)
        print(
            f"\ntransformers takes {theirs * 1e3:.0f} ms for that request: we are {theirs / whole:.2f} times as fast."
        )
    if engine.ranks.in_use.fell_back or compiled:
        return [
            Row(name, "FAIL", f"it compiled {', '.join(compiled)} after its warm-up" if compiled else "it fell back")
        ]
    return [Row(name, "pass", "nothing fell back, ran out of memory, or was compiled after the warm-up")]


def _decoding(engine: Engine, floor: float, on_gpu: bool) -> None:
    def step_seconds(group: list[Messages], **options: Any) -> float:
        steps = _run(engine, _requests(engine, group, TOKENS, **options))
        full = [step.seconds for step in steps if step.plan.only_decodes and len(step.outputs) == len(group)]
        return sum(full[2:-1]) / len(full[2:-1])  # skip the ends, where a timing includes a neighbouring step

    one = median(step_seconds([chats.digits(200)]) for _ in range(REPEATS))
    _report("Decoding one request, each token", one, f"{floor / one:.0%} of bandwidth; {1 / one:.0f} tokens/s")
    if not on_gpu:
        return
    _report("The same with top-p", step_seconds([chats.digits(200)], **_TOP_P))
    for count in (min(wanted, engine.limits.max_batch_size) for wanted in (8, 64)):
        seconds = step_seconds([chats.digits(200 + i) for i in range(count)], **_TOP_P)
        _report(f"Decoding {count} with top-p, each step", seconds, f"{count / seconds:,.0f} tokens/s")
    if engine.limits.max_total_tokens > 31_000:
        _report(
            "Decoding 8, of which one has 30,000 tokens", step_seconds([chats.digits(30_000)] + [chats.digits(200)] * 7)
        )


def _prefill(engine: Engine, peak: float, on_gpu: bool) -> None:
    template = len(engine.request(chats.digits(1)).token_ids) - 1
    for tokens in (128, 4096) if on_gpu else (128,):
        requests = _requests(engine, [chats.digits(tokens - template)], 1)
        seconds = _repeated(lambda requests=requests: _run(engine, requests))  # type: ignore[misc]
        share = ceilings.prefill_operations(engine.spec.text, tokens) / seconds / peak
        _report(f"Prefill of {tokens:,} tokens", seconds, f"{share:.0%} of the peak")
    width, height = (1920, 1080) if on_gpu else (224, 224)
    requests = _requests(engine, [chats.user(chats.picture(width, height, seed=0))], 1)
    seconds = median(sum(step.vision_seconds for step in _run(engine, requests)) for _ in range(REPEATS + 2))
    share = ceilings.vision_operations(engine.spec, requests[0].spans[0].image.num_tokens) / seconds / peak
    _report(f"Encoding a {width}x{height} picture", seconds, f"{share:.0%} of the peak")


def _under_load(engine: Engine, photo: bytes | None) -> None:
    """64 requests at once, each with its own picture and its own length of answer."""
    sizes = random.Random(0)
    pictures = [chats.picture(sizes.randint(320, 1280), sizes.randint(240, 720), seed) for seed in range(64)]
    group = [chats.user(picture, "Describe this picture.") for picture in [photo or pictures[0], *pictures[1:]]]
    requests = [
        replace(request, sampling=replace(request.sampling, max_tokens=sizes.randint(32, 192)))
        for request in _requests(engine, group, 192, **_TOP_P)
    ]
    with watching.timeline() as load:
        started = time.perf_counter()
        _run(engine, requests)
        seconds = time.perf_counter() - started
    idle = f"the card idle {1 - load.busy_seconds / seconds:.1%} of the time"
    _report("64 image requests at once", seconds, f"{idle}; {64 / seconds:.1f} requests/s")
    with watching.timeline() as one:
        _run(engine, _requests(engine, [chats.digits(200)], 256))
    print(f"\nThose 64 requests:\n\n{load.table()}\n\nOne request of 256 tokens:\n\n{one.table()}", flush=True)


def _largest_step(engine: Engine) -> None:
    """With the cache at its full size, the largest picture must fit beside a full batch of the costliest sampling."""
    vision, limits = engine.spec.vision, engine.limits
    side = int(min(vision.max_pixels, (limits.max_input_tokens - 200) * vision.token_side**2) ** 0.5)
    group = [chats.digits(1)] * (limits.max_batch_size - 1) + [chats.user(chats.picture(side, side, seed=0))]
    _run(engine, _requests(engine, group, 12, repetition_penalty=1.1, logprobs=True, top_logprobs=20, **_TOP_P))


def _transformers_seconds(folder: Path, dtype: torch.dtype, device: str) -> float:
    def with_random_weights(_: Path, config: Any, **options: Any) -> Any:
        with torch.device(device):
            return AutoModelForImageTextToText.from_config(config, **options).eval()

    with patch.object(AutoModelForImageTextToText, "from_pretrained", with_random_weights):
        reference = Reference(folder, dtype, device)
    return _repeated(lambda: reference.generate(_SMALL, max_tokens=TOKENS, eos_token_id=None))


def _requests(engine: Engine, group: list[Messages], max_tokens: int, **options: Any) -> list[Request]:
    rules = replace(Options(max_tokens=max_tokens, temperature=0, ignore_eos=True), **options)
    return [engine.request(chat, rules) for chat in group]


def _run(engine: Engine, requests: list[Request]) -> list[FinishedStep]:
    for request in requests:
        engine.add(request)
    steps = [engine.core.step() for _ in iter(lambda: engine.core.has_work, False)]
    if any(output.finish_reason == "error" for step in steps for _, output in step.outputs):
        raise RuntimeError("The model's output was not finite.")
    return steps


def _repeated(work: Callable[[], object]) -> float:
    """The median seconds, after one run to warm up."""
    times = []
    for _ in range(1 + REPEATS):
        started = time.perf_counter()
        work()
        times.append(time.perf_counter() - started)
    return median(times[1:])


def _report(work: str, seconds: float, note: str = "") -> None:
    print(f"| {work} | {seconds * 1e3:,.{2 if seconds < 0.02 else 1}f} | {note} |", flush=True)
