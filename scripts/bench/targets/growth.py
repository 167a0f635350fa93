"""The rows for how the server's CPU time grows with the queue and with a request's images.

They use the `tiny` stand-in whatever the model, since a larger one would hide the server's own costs.
"""

import tempfile
from collections.abc import Callable, Iterator
from contextlib import suppress
from pathlib import Path
from statistics import median

import psutil

from deployments.cli.bench.load import image_part, make_jpeg
from scripts.bench.targets.arena import Arena
from scripts.bench.targets.ours import Ours, serve
from scripts.bench.targets.results import TargetRow
from scripts.models.standin import write_standin

FACTOR = 10
REQUESTS, IMAGES = 20, 6


def growth_rows(arena: Arena) -> Iterator[TargetRow]:
    arena.stop_server()
    with tempfile.TemporaryDirectory() as folder:
        write_standin("tiny", Path(folder))
        with serve("ours", Path(folder), "--max-batch-size", 4, "--max-concurrent-requests", FACTOR * REQUESTS) as ours:

            def queue(count: int) -> None:
                ours.serve(arena.requests(count, 8, None, 4))

            def album(count: int) -> None:
                images = [image_part(make_jpeg((112, 112), arena.rng)) for _ in range(count)]
                ours.send([([{"role": "user", "content": images}], 1, 0)])

            yield _growth("Cost of a request, ten times as many waiting", ours, queue, REQUESTS, arena.repeats)
            yield _growth("Cost of an image, ten times as many", ours, album, IMAGES, arena.repeats)


def _growth(work: str, ours: Ours, send: Callable[[int], None], few: int, repeats: int) -> TargetRow:
    many = FACTOR * few

    def cost(count: int) -> float:
        """Returns milliseconds per item. Both sizes send the same number of items in all."""
        before = _cpu_seconds(ours)
        for _ in range(many // count):
            send(count)
        return 1e3 * (_cpu_seconds(ours) - before) / many

    send(many)  # the first time, memory and threads are still being claimed
    small, large = map(list, zip(*[(cost(few), cost(many)) for _ in range(repeats)], strict=True))
    detail = f"{median(large):.1f} ms of CPU at {many} against {median(small):.1f} at {few}, on `tiny`"
    return TargetRow(
        work, median(large) / median(small), 1.2, detail, ceiling=True, samples={"few": small, "many": large}
    )


def _cpu_seconds(ours: Ours) -> float:
    total = 0.0
    for process in ours.processes():
        with suppress(psutil.NoSuchProcess):
            times = process.cpu_times()  # a process that has ended is counted as its parent's child
            total += times.user + times.system + times.children_user + times.children_system
    return total
