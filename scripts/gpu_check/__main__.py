"""Run the GPU tests and a benchmark on random checkpoints. Exits 1 if a test fails."""

import argparse
import gc
import logging
import sys
import tempfile
import time
import traceback
from pathlib import Path

import torch
import transformers

from deployments.verify.judge import Row, table
from scripts.gpu_check.benchmark import benchmark
from scripts.gpu_check.checks import all_checks
from scripts.standin import SHAPES, write_standin


def main() -> None:
    parser = argparse.ArgumentParser(prog="scripts/gpu-check", description=__doc__)
    parser.add_argument("--device", choices=["cuda", "cpu"], default="cuda", help="cpu only rehearses this script")
    parser.add_argument("--only", default="", help="run only the tests whose name contains this")
    parser.add_argument("--bench", nargs="*", choices=SHAPES, default=["2b"], help="shapes to time; default: 2b")
    parser.add_argument(
        "--no-baseline", action="store_true", help="do not time transformers, which takes a second copy"
    )
    args = parser.parse_args()
    if args.device == "cuda" and not torch.cuda.is_available():
        sys.exit("torch finds no GPU.")
    logging.basicConfig(level=logging.WARNING, format="  %(message)s")
    name = torch.cuda.get_device_name() if args.device == "cuda" else "CPU"
    print(f"{name}, torch {torch.__version__}, transformers {transformers.__version__}", flush=True)

    started, rows = time.monotonic(), []
    with tempfile.TemporaryDirectory() as temporary:
        write_standin("gpu", Path(temporary, "gpu"))
        for name, check in all_checks(Path(temporary, "gpu"), args.device):
            if args.only in name:
                print(f"{time.monotonic() - started:4.0f} s  {name}", flush=True)
                try:
                    rows += check()
                except Exception as error:
                    traceback.print_exc()
                    rows.append(Row(name, "FAIL", f"{type(error).__name__}: {error}".splitlines()[0]))
                _free_memory()
        print(f"\n{table(rows)}", flush=True)

        logging.getLogger("engine").setLevel(logging.INFO)  # the kernels in use, and the measured and predicted peaks
        for shape in args.bench:
            write_standin(shape, Path(temporary, shape), offline=True)
            benchmark(Path(temporary, shape), args.device, baseline=not args.no_baseline)
            _free_memory()
    print(f"\nDone in {time.monotonic() - started:.0f} s.")
    sys.exit(any(row.result != "pass" for row in rows))


def _free_memory() -> None:
    gc.collect()
    torch.cuda.empty_cache()


if __name__ == "__main__":  # not in the ranks' processes, which import this module too
    main()
