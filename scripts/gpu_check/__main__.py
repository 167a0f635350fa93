"""Check the engine on a GPU against transformers, and measure its speed. Exits 1 if a part fails."""

import argparse
import os
import sys
import tempfile
import time
from concurrent.futures import ThreadPoolExecutor
from functools import partial
from pathlib import Path

import torch
import transformers

from deployments.cli.verify.judge import table
from engine.errors import SetupError
from engine.runtime.device import use_gpu
from scripts.gpu_check import checkpoints
from scripts.gpu_check.benchmark import benchmark
from scripts.gpu_check.checks import ALONE, all_checks
from scripts.gpu_check.isolation import run_apart

_BYTES_FOR_A_CHECK = 5 * 2**30
_CHECK_SECONDS, _BENCHMARK_SECONDS = 240, 420
_TIMED = ["7b", "7b-awq", "30b-a3b", "3.5-27b"]


def main() -> None:
    parser = argparse.ArgumentParser(prog="scripts/gpu-check", description=__doc__)
    parser.add_argument("--device", choices=["cuda", "cpu"], default="cuda", help="cpu only tries this script out")
    parser.add_argument("--only", default="", help="run only the checks whose name contains this")
    parser.add_argument("--bench", nargs="*", choices=checkpoints.BENCHMARKS, default=_TIMED, help="models to time")
    parser.add_argument("--no-baseline", action="store_true", help="do not time transformers")
    parser.add_argument("--photo", type=Path, help="a picture to ask about, in place of a made-up one")
    args = parser.parse_args()
    try:
        photo = args.photo and args.photo.read_bytes()
    except OSError as error:
        parser.error(f"--photo cannot be read: {error}")
    name, at_once = "CPU", 1
    if args.device == "cuda":
        try:
            card = torch.cuda.get_device_properties(use_gpu())
        except SetupError as error:
            sys.exit(str(error))
        name, at_once = card.name, max(1, min(os.cpu_count() or 1, card.total_memory // _BYTES_FOR_A_CHECK))
    print(f"{name}, torch {torch.__version__}, transformers {transformers.__version__}", flush=True)

    started = time.monotonic()
    with tempfile.TemporaryDirectory() as temporary:
        folder = Path(temporary)
        checkpoints.write_bases(folder)
        known = all_checks(folder, args.device, photo)
        if not (checks := {name: check for name, check in known.items() if args.only in name}):
            parser.error(f"no check's name contains {args.only!r}. The checks are: {', '.join(known)}.")
        run_check = partial(run_apart, seconds=_CHECK_SECONDS)
        with ThreadPoolExecutor(at_once) as threads:
            shared = [threads.submit(run_check, name, check) for name, check in checks.items() if name not in ALONE]
        rows = [row for future in shared for row in future.result()]
        rows += [row for name, check in checks.items() if name in ALONE for row in run_check(name, check)]
        print(f"\n{table(rows)}", flush=True)

        timed = []
        for model in args.bench:
            work = partial(benchmark, model, folder, args.device, not args.no_baseline, photo)
            timed += run_apart(model, work, _BENCHMARK_SECONDS)
        print(f"\n{table(timed)}" if timed else "")
    print(f"\nDone in {time.monotonic() - started:.0f} s.")
    sys.exit(any(row.result == "FAIL" for row in rows + timed))


if __name__ == "__main__":  # not in the other processes, which import this module too
    main()
