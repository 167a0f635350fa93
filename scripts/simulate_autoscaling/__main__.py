"""Compare the load policy with Ray's request-count policy on simulated traffic, and print a Markdown table."""

import argparse
import importlib.util
import logging
import math
from pathlib import Path

from scripts.simulate_autoscaling.plot import plot
from scripts.simulate_autoscaling.run import Result
from scripts.simulate_autoscaling.study import Comparison, compare
from scripts.simulate_autoscaling.traffic import SHAPES

CASES = [("mixed", 16), ("mixed", 64), ("mixed", 1000), ("bursty", 16), ("daily", 16), ("image-heavy", 16)]
HEADINGS = ["Traffic", "Most replicas", "`load`", "`requests`", "Tuned, at equal hours", "Tuned, at equal share"]


def main() -> None:
    parser = argparse.ArgumentParser(prog="python -m scripts.simulate_autoscaling", description=__doc__)
    parser.add_argument("--traffic", choices=SHAPES, help="run only this traffic")
    parser.add_argument("--max-replicas", type=int, choices=sorted({most for _, most in CASES}), help="only this size")
    parser.add_argument("--plot", type=Path, help="a PNG or SVG file to write; needs matplotlib")
    args = parser.parse_args()
    cases = [
        (shape, most) for shape, most in CASES if args.traffic in (None, shape) and args.max_replicas in (None, most)
    ]
    if not cases:
        parser.error("only the mixed traffic runs at that size")
    if args.plot and not importlib.util.find_spec("matplotlib"):
        parser.error("--plot needs matplotlib")
    logging.getLogger("ray.serve").setLevel(logging.WARNING)

    _print_row(HEADINGS)
    _print_row(["---"] * len(HEADINGS))
    comparisons = []
    for comparison in compare(cases):
        comparisons.append(comparison)
        _print_row(_cells(comparison))
    for comparison in comparisons:
        print(f"\nThe best settings of Ray's policy for {comparison.shape}, up to {comparison.most_replicas} replicas:")
        for setting, result in comparison.requests.items():
            print(f"  {_summary(result)}:", *(f"{name}={value:g}" for name, value in setting._asdict().items()))
    if args.plot:
        plot(comparisons, args.plot)


def _cells(comparison: Comparison) -> list[str]:
    share, hours = comparison.share_at_equal_hours, comparison.hours_at_equal_share
    return [
        comparison.shape,
        f"{comparison.most_replicas:,}",
        _summary(comparison.load),
        _summary(comparison.requests_default),
        "none as cheap" if math.isnan(share) else f"{share:.2%}",
        "none as good" if math.isnan(hours) else f"{hours:,.1f} h ({hours / comparison.load.gpu_hours - 1:+.0%})",
    ]


def _summary(result: Result) -> str:
    return f"{result.within:.2%}, {result.gpu_hours:,.1f} h, {result.token_seconds * 1000:.0f} ms"


def _print_row(cells: list[str]) -> None:
    print("|", " | ".join(cells), "|", flush=True)


if __name__ == "__main__":
    main()
