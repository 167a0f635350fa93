"""`Stages` times the parts of a start, for one line in the log."""

import time


class Stages:
    def __init__(self) -> None:
        self._last = time.monotonic()
        self._seconds: dict[str, float] = {}

    def ended(self, stage: str) -> None:
        now = time.monotonic()
        self._seconds[stage], self._last = now - self._last, now

    @property
    def seconds(self) -> float:
        return sum(self._seconds.values())

    def __str__(self) -> str:
        parts = ", ".join(f"{stage} {seconds:.1f}" for stage, seconds in self._seconds.items())
        return f"{self.seconds:.1f} s ({parts})"
