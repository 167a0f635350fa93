"""The gaps between streamed tokens while 1080p pictures arrive, with and without --disaggregated-encoder.

The models sleep for a modelled cost. Everything else is real: HTTP, decoding, the scheduler and the transport.

python -m scripts.bench.encoder_pool --max-batch-prefill-tokens 1024
"""

import argparse
import asyncio
import base64
import io
import json
import os
import re
import tempfile
import time
from pathlib import Path
from typing import Any

import aiohttp
import numpy as np
import PIL.Image

from deployments.cli.local_ray import local_ray, loopback_environment
from deployments.cli.server_process import free_port
from deployments.settings.sources import load_settings
from scripts.bench.streaming import SIGN

_ANSWER_TOKENS = 8  # for a picture
_REPORT_SECONDS = 1.5  # for the replicas' counts to reach /metrics


def picture_body(seed: int) -> bytes:
    blotches = PIL.Image.fromarray(np.random.default_rng(seed).integers(0, 256, (27, 48, 3), dtype=np.uint8))
    blotches.resize((1920, 1080), PIL.Image.Resampling.BILINEAR).save(file := io.BytesIO(), "JPEG")
    url = "data:image/jpeg;base64," + base64.b64encode(file.getvalue()).decode()
    return _body([{"type": "image_url", "image_url": {"url": url}}], _ANSWER_TOKENS)


def _body(content: object, max_tokens: int) -> bytes:
    messages = [{"role": "user", "content": content}]
    return json.dumps({"messages": messages, "max_tokens": max_tokens, "stream": True}).encode()


async def measure(url: str, streams: int, pictures: list[bytes], pauses: list[float]) -> dict[str, Any]:
    """The first picture only warms the server up."""

    async def follow(body: bytes, times: list[float]) -> None:
        async with session.post("/v1/chat/completions", data=body) as response:
            async for data in response.content.iter_any():
                times += [time.perf_counter()] * data.count(SIGN)

    async def first_token_seconds(body: bytes, delay: float) -> float:
        await asyncio.sleep(delay)
        sent, times = time.perf_counter(), list[float]()
        await follow(body, times)
        if len(times) != _ANSWER_TOKENS:
            raise RuntimeError(f"{len(times)} of a picture's {_ANSWER_TOKENS} tokens arrived.")
        return times[0] - sent

    async with aiohttp.ClientSession(
        url, headers={"content-type": "application/json"}, raise_for_status=True
    ) as session:
        arrivals: list[list[float]] = [[] for _ in range(streams)]
        chats = [asyncio.create_task(follow(_body("Go on.", 20_000), times)) for times in arrivals]
        await first_token_seconds(pictures[0], 1)
        started = time.perf_counter()
        first_tokens = await asyncio.gather(*map(first_token_seconds, pictures[1:], np.cumsum(pauses)))
        seconds = time.perf_counter() - started
        if not all(chat.cancel() for chat in chats):
            raise RuntimeError("A stream ended before the last picture.")
        await asyncio.sleep(_REPORT_SECONDS)
        metrics = await (await session.get("/metrics")).text()
    gaps = 1000 * np.concatenate([np.diff([at for at in times if at >= started]) for times in arrivals])
    return {
        "p99_gap_ms": round(float(np.percentile(gaps, 99))),
        "longest_gap_ms": round(float(gaps.max())),
        "tokens_per_second_per_stream": round(len(gaps) / seconds / streams, 1),
        "picture_first_token_ms": round(1000 * float(np.median(first_tokens))),
        "fallbacks": float(re.findall(r"^qwen2vl_encoder_fallbacks_total (\S+)", metrics, re.MULTILINE)[0]),
    }


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--max-batch-prefill-tokens", type=int, help="Default: the server's.")
    parser.add_argument("--streams", type=int, default=16)
    parser.add_argument("--pictures", type=int, default=16)
    parser.add_argument("--pictures-per-second", type=float, default=0.5, help="Arrivals are Poisson.")
    args = parser.parse_args()
    pictures = [picture_body(seed) for seed in range(args.pictures + 1)]
    pauses = np.random.default_rng(0).exponential(size=args.pictures)
    pauses *= 1 / args.pictures_per_second / pauses.mean()
    results = {}
    with loopback_environment() as environment, tempfile.TemporaryDirectory() as folder:
        os.environ.update(environment)
        from deployments.cli.serve import start_serve
        from scripts.bench.sleeping_model import sleeping_application
        from scripts.models.standin import write_standin

        write_standin("tiny", Path(folder))
        flags = {"model_id": folder, "device": "cpu", "max_batch_prefill_tokens": args.max_batch_prefill_tokens}
        settings = load_settings(flags | {"port": free_port()}, {}, {})
        with local_ray(echo_logs=False):
            start_serve(settings)
            for side in ("default", "pool"):
                with sleeping_application(settings.model_copy(update={"disaggregated_encoder": side == "pool"})):
                    run = measure(f"http://127.0.0.1:{settings.port}", args.streams, pictures, pauses.tolist())
                    results[side] = asyncio.run(run)
                print(f"{side}: {results[side]}", flush=True)
    print(f"p99 gap, pool over default: {results['pool']['p99_gap_ms'] / results['default']['p99_gap_ms']:.2f}")


if __name__ == "__main__":
    main()
