"""The engine in this process, beside transformers' `generate` and beside the device's memory bandwidth."""

import time
from collections.abc import Callable
from contextlib import closing
from pathlib import Path
from statistics import median
from typing import Any

import torch

from deployments.verify import chats
from deployments.verify.reference import Reference
from engine.local import Engine, EngineConfig, Options
from scripts.gpu_check.checks import only_runner

TOKENS = 64
REPEATS = 3
SPEED_TARGET = 5  # times transformers, for one request on the 2B's shape
BANDWIDTH_TARGET = 0.7  # for one request on the 7B's shape


def benchmark(folder: Path, device: str, baseline: bool) -> None:
    bandwidth = _bandwidth(device)
    print(f"\n{folder.name}: a 448x448 image and {TOKENS} tokens a request. Copying moves {bandwidth / 1e9:.0f} GB/s.")
    print("| At once | First token, ms | Per token, ms | Of bandwidth | transformers, ms and ms | Whole request |")
    print("| --- | --- | --- | --- | --- | --- |")
    config = EngineConfig(
        str(folder),
        device="cuda" if device == "cuda" else "cpu",
        max_batch_total_tokens=32768,
        prefix_caching=False,  # the same prompts are timed again and again
        max_cached_image_tokens=0,
    )
    with closing(Engine(config)) as engine:
        runner = only_runner(engine)
        reference = Reference(folder, runner.dtype, device) if baseline else None
        verdicts = []
        for count in (1, 8):
            batch = [chats.user(chats.picture(448, 448, seed), "Describe this picture.") for seed in range(count)]

            def ours(tokens: int, batch: Any = batch) -> object:
                options = Options(max_tokens=tokens, temperature=0, ignore_eos=True)
                return engine.generate([engine.request(chat, options) for chat in batch])

            def theirs(tokens: int, batch: Any = batch) -> object:
                return reference and reference.generate(*batch, max_tokens=tokens, eos_token_id=None)

            first, each = _time(ours)
            share = _decoder_bytes(engine) / each / bandwidth
            cells = [count, f"{first * 1e3:.0f}", f"{each * 1e3:.2f}", f"{share:.0%}", "", ""]
            if count == 1:
                verdicts.append(f"decoding uses {share:.0%} of bandwidth (target on 7b: {BANDWIDTH_TARGET:.0%})")
            if reference:
                their_first, their_each = _time(theirs)
                ratio = (their_first + (TOKENS - 1) * their_each) / (first + (TOKENS - 1) * each)
                cells[-2:] = f"{their_first * 1e3:.0f} and {their_each * 1e3:.2f}", f"{ratio:.2f} times as fast"
                if count == 1:
                    speeds = f"{ratio:.2f} times transformers' speed in all, {their_each / each:.2f} in decoding"
                    verdicts.append(f"{speeds} (target on 2b: {SPEED_TARGET})")
            print("| " + " | ".join(map(str, cells)) + " |", flush=True)
    print(f"\nOne request on {folder.name}: {'; '.join(verdicts)}.", flush=True)


def _time(generate: Callable[[int], object]) -> tuple[float, float]:
    """Seconds to the first token, and for each later one. Both sides end by reading their tokens."""

    def seconds(tokens: int) -> float:
        started = time.perf_counter()
        generate(tokens)
        return time.perf_counter() - started

    seconds(2)
    first, whole = (median(seconds(tokens) for _ in range(REPEATS)) for tokens in (1, TOKENS))
    return first, (whole - first) / (TOKENS - 1)


def _decoder_bytes(engine: Engine) -> int:
    """The matrices that every decode step reads: the layers' and the output head. The cache is left out."""
    text = engine.spec.text
    return (text.layer_matrix_parameters + text.vocab_size * text.hidden_size) * only_runner(engine).dtype.itemsize


def _bandwidth(device: str) -> float:
    """Bytes read and written each second by a large copy."""
    source = torch.ones(2**28, dtype=torch.float32 if device == "cuda" else torch.uint8, device=device)
    target, times = source.clone(), []
    for _ in range(5):
        target[0].item()  # waits for the device
        started = time.perf_counter()
        for _ in range(10):
            target.copy_(source)
        target[0].item()
        times.append((time.perf_counter() - started) / 10)
    return 2 * source.nbytes / median(times)
