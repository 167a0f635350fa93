"""Time the server, through HTTP and with default settings, beside transformers' `generate` on the same weights.

Both get the same prompts and take turns. transformers gets concurrent requests as one batch, and each row shows it
in whichever dtype was faster. Figures are medians over the repeats.
"""

import argparse
import asyncio
import time
from dataclasses import replace
from itertools import product
from statistics import median

import numpy as np
import torch
from transformers.generation.streamers import BaseStreamer

from deployments.bench.command import counts, size
from deployments.bench.load import Prompt, make_prompts
from deployments.bench.measure import Summary, Target, Timing, measure, summarize
from deployments.server_process import qwen2vl_serve
from deployments.verify.reference import Reference


class Clock(BaseStreamer):
    def __init__(self) -> None:
        self.times: list[float] = []  # the first is the prompt's

    def put(self, value: torch.Tensor) -> None:
        self.times.append(time.perf_counter())

    def end(self) -> None:
        pass


def time_generate(reference: Reference, prompts: list[Prompt], max_tokens: int) -> Summary:
    chats = [prompt.chat() for prompt in prompts]
    clock, sent = Clock(), time.perf_counter()
    answers = reference.generate(*chats, max_tokens=max_tokens, eos_token_id=None, streamer=clock)
    timing = Timing(sent, clock.times[1], clock.times[-1], prompt_tokens=0, output_tokens=0)
    return summarize([replace(timing, output_tokens=len(answer)) for answer in answers])


def medians(runs: list[Summary]) -> tuple[float, float, float]:
    return (
        median(run.first_token_ms for run in runs),
        median(run.per_token_ms or 0 for run in runs),
        median(run.tokens_per_second for run in runs),
    )


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("model")
    parser.add_argument("--concurrency", type=counts, default="1,8")
    parser.add_argument("--image-size", type=size, default="448x448")
    parser.add_argument("--words", type=int, default=64)
    parser.add_argument("--max-tokens", type=int, default=64)
    parser.add_argument("--repeats", type=int, default=3)
    parser.add_argument("--dtype", default="auto", help="the server's")
    parser.add_argument("--baseline-dtypes", default="bfloat16,float32")
    args = parser.parse_args()

    device = "cuda" if torch.cuda.is_available() else "cpu"
    references = {name: Reference(args.model, getattr(torch, name), device) for name in args.baseline_dtypes.split(",")}
    rng, started = np.random.default_rng(0), time.monotonic()
    with qwen2vl_serve("--model-id", args.model, "--dtype", args.dtype, "--num-shard", 1) as server:
        server.wait_until_healthy(seconds=1800)
        print(f"Healthy after {time.monotonic() - started:.0f} s. Each cell is ours / transformers.\n")
        print("| Load | At once | First token, ms | Per token, ms | Tokens/s | Ratio | transformers' dtype |")
        print("| --- | --- | --- | --- | --- | --- | --- |")
        target = Target(f"{server.url}/v1")
        for load, concurrency in product(["text", "image"], args.concurrency):
            runs: dict[str, list[Summary]] = {name: [] for name in ("ours", *references)}
            for max_tokens in [2] + [args.max_tokens] * args.repeats:  # the first round only warms up
                prompts = make_prompts(concurrency, args.words, args.image_size if load == "image" else None, rng)
                runs["ours"].append(summarize(asyncio.run(measure(target, prompts, concurrency, max_tokens))))
                for name, reference in references.items():
                    runs[name].append(time_generate(reference, prompts, max_tokens))
            figures = {name: medians(summaries[1:]) for name, summaries in runs.items()}
            best = max(references, key=lambda name: figures[name][2])
            ours, theirs = figures["ours"], figures[best]
            cells = [f"{a:.{digits}f} / {b:.{digits}f}" for a, b, digits in zip(ours, theirs, (0, 1, 1), strict=True)]
            print(f"| {load} | {concurrency} | {' | '.join(cells)} | {ours[2] / theirs[2]:.2f} | {best} |", flush=True)


if __name__ == "__main__":
    main()
