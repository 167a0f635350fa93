"""Measure the speed targets on a CPU, and print the table. docs/performance.md describes each row."""

import argparse
import sys
import traceback
from pathlib import Path

from deployments.cli.bench.command import count
from deployments.cli.bench.measure import BenchError, Target, api_url
from deployments.cli.local_ray import stop_on_signals
from scripts.bench.targets import report, results
from scripts.bench.targets.arena import Arena, note
from scripts.bench.targets.chat import chat_rows
from scripts.bench.targets.context import context_rows
from scripts.bench.targets.growth import growth_rows
from scripts.bench.targets.mixed import mixed_rows
from scripts.bench.targets.plumbing import step_rows, streaming_rows
from scripts.bench.targets.sides import Remote
from scripts.bench.targets.speed import default_rows, int8_rows

STAGES = {  # those that share the default server come first
    ("one", "eight", "peers", "memory"): default_rows,
    ("mixed",): mixed_rows,
    ("chat",): chat_rows,
    ("context",): context_rows,
    ("int8",): int8_rows,
    ("growth",): growth_rows,
    ("step",): step_rows,
    ("streaming",): streaming_rows,
}
ROWS = [row for rows in STAGES for row in rows]


def peer(text: str) -> Remote:
    name, url = text.split("=", 1)
    return Remote(name, Target(api_url(url)))


def parse_arguments() -> argparse.Namespace:
    parser = argparse.ArgumentParser(prog="python -m scripts.bench.targets", description=__doc__)
    add = parser.add_argument
    add("model", type=Path, help="a checkpoint's folder, whose name is the model's in the table")
    add("--rows", nargs="*", choices=ROWS, default=ROWS, help="default: all; with none, only print and draw")
    add("--peer", type=peer, action="append", default=[], metavar="NAME=URL", help="a server of the same weights")
    add("--int8-peer", type=peer, action="append", default=[], metavar="NAME=URL", help="one of them in 8 bits")
    add("--repeats", type=count, default=3)
    add("--mixed-scale", type=float, default=1, help="multiplies the sizes of the mixed requests")
    add("--no-pause", action="store_true", help="leave our idle server running during the others' turns")
    add("--out", type=Path, default=Path("results.json"), help="rows are added to it, and the chart is put beside it")
    args = parser.parse_args()
    if not (args.model / "config.json").exists():
        parser.error(f"{args.model} is not a checkpoint's folder")
    return args


def main() -> None:
    args = parse_arguments()
    stop_on_signals()  # or a paused server would be left behind
    checkpoint = args.model.resolve()
    failed: list[str] = []
    arena = Arena(checkpoint, args.rows, args.repeats, args.mixed_scale, not args.no_pause, args.peer, args.int8_peer)
    try:
        for each in (*args.peer, *args.int8_peer):
            each.serve(arena.requests(1, 1, 56, 3))
    except BenchError as error:
        sys.exit(f"A peer cannot be measured. {error}")
    try:
        for names, stage in STAGES.items():
            try:
                for row in stage(arena) if arena.wants(*names) else ():
                    results.add(args.out, checkpoint.name, row)
                    note(f"{row.work}: {row.show(row.value)}; {row.detail}")
            except Exception:  # the other stages are still worth their time
                traceback.print_exc()
                failed += filter(arena.wants, names)
                arena.stop_server()
    finally:
        arena.stop_server()
    if measured := results.load(args.out):
        print(report.table(measured))
        report.chart(measured, args.out.with_suffix(".png"))
    if failed:
        sys.exit(f"Not finished: --rows {' '.join(failed)}")


if __name__ == "__main__":
    main()
