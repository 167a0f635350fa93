"""The flags and the report of `qwen2vl bench`."""

import argparse
import asyncio
import json
import os
import sys
from dataclasses import asdict
from itertools import product

import numpy as np

from deployments.cli.bench.load import make_prompts
from deployments.cli.bench.measure import Target, api_url, measure, summarize

_COLUMNS = {
    "load": "load",
    "concurrency": "at once",
    "requests": "requests",
    "prompt_tokens": "tokens in",
    "cached_tokens": "cached",
    "output_tokens": "tokens out",
    "first_token_ms": "first token ms",
    "first_token_p95_ms": "its p95 ms",
    "per_token_ms": "ms per token",
    "tokens_per_second": "tokens/s",
}


def add_bench_arguments(parser: argparse.ArgumentParser) -> None:
    add = parser.add_argument
    add("--url", default="http://127.0.0.1:3000", help="The server, with or without /v1. Default: %(default)s.")
    add("--model", help="The model to ask for. Default: the first that the server lists.")
    add("--load", choices=["text", "image", "both"], default="both", help="Default: %(default)s.")
    add("--concurrency", type=counts, default="1,8", help="Requests kept open; a row for each. Default: %(default)s.")
    add("--requests", type=count, help="Requests for each row. Default: three times the concurrency.")
    add("--max-tokens", type=count, default=64, help="The length of each answer. Default: %(default)s.")
    add("--words", type=count, default=64, help="Words in each prompt. Default: %(default)s.")
    add("--image-size", type=size, default="448x448", help="WIDTHxHEIGHT. Default: %(default)s.")
    add("--seed", type=count, help="Repeats the prompts of an earlier run, which a server may have cached.")
    add("--allow-eos", action="store_true", help="Do not send ignore_eos, for servers that refuse it.")
    add("--json", action="store_true", help="Print JSON in place of the table.")
    parser.epilog = "If OPENAI_API_KEY is set, it is sent to the server as a bearer token."


def run_bench(args: argparse.Namespace) -> None:
    target = Target(api_url(args.url), args.model, os.environ.get("OPENAI_API_KEY"), ignore_eos=not args.allow_eos)
    rng, rows = np.random.default_rng(args.seed), []
    for load, concurrency in product(["text", "image"] if args.load == "both" else [args.load], args.concurrency):
        image_size = args.image_size if load == "image" else None
        warm_up, *prompts = make_prompts(1 + (args.requests or 3 * concurrency), args.words, image_size, rng)
        asyncio.run(measure(target, [warm_up], 1, max_tokens=2))
        summary = summarize(asyncio.run(measure(target, prompts, concurrency, args.max_tokens)))
        rows.append({"load": load, "concurrency": concurrency} | asdict(summary))
        if target.ignore_eos and summary.output_tokens != args.max_tokens:
            print("The server did not honour ignore_eos: its answers have other lengths.", file=sys.stderr)
        if not args.json:
            if len(rows) == 1:
                print(_line(dict(_COLUMNS)))
            print(_line(rows[-1]), flush=True)
    if args.json:
        print(json.dumps(rows, indent=2))


def _line(row: dict[str, object]) -> str:
    cells = {key: f"{value:.1f}" if isinstance(value, float) else str(value or "-") for key, value in row.items()}
    return "  ".join(cells[key].rjust(max(5, len(title))) for key, title in _COLUMNS.items())


# argparse names these functions in its errors: "invalid count value: '0'".


def count(text: str) -> int:
    if int(text) < 1:
        raise ValueError(text)
    return int(text)


def counts(text: str) -> list[int]:
    return [count(part) for part in text.split(",")]


def size(text: str) -> tuple[int, int]:
    width, _, height = text.lower().partition("x")
    return count(width), count(height or width)
