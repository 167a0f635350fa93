"""Counting a job's rows, and saying how it goes."""

import logging
import time
from collections import Counter
from datetime import timedelta
from typing import Any

from deployments.telemetry import status

logger = logging.getLogger(__name__)

_FAILURES_SHOWN = 10


class Progress:
    def __init__(self, total: int) -> None:
        self.total, self.done = total, 0
        self.failures: Counter[str] = Counter()  # by error code
        self._cut_short: Counter[str] = Counter()  # answers, by finish reason
        self._repaired = 0  # answers that were sampled again after a loop
        self._rows = self._pages = self._shown = 0  # in this run
        self._last_row_seconds = 0.0
        self.start_clock()

    def start_clock(self) -> None:
        self._started = time.monotonic()

    @property
    def seconds(self) -> float:
        return time.monotonic() - self._started

    def count_earlier(self, row: dict[str, Any]) -> None:
        self.done += 1
        if row["error"]:
            self.failures[row["error"]["code"]] += 1
        for choice in row["response"]["body"].get("choices", ()):
            self._repaired += bool(choice.get("repetition_retries"))
            if choice["finish_reason"] in ("length", "repetition"):
                self._cut_short[choice["finish_reason"]] += 1

    def count(self, row: dict[str, Any], pages: int) -> None:
        self.count_earlier(row)
        self._rows, self._pages = self._rows + 1, self._pages + pages
        self._last_row_seconds = self.seconds
        if row["error"] and self._shown < _FAILURES_SHOWN:
            self._shown += 1
            fields = {"id": row["id"], "custom_id": row["custom_id"], "error": row["error"]["message"]}
            logger.warning("A row failed.", extra={"fields": fields})

    def show(self) -> None:
        rate = self._rows / self.seconds
        left = f", about {timedelta(seconds=round((self.total - self.done) / rate))} left" if rate else ""
        failed = self.failures.total()
        logger.info(
            "%d of %d rows are done, %d failed, %.2f rows a second%s.", self.done, self.total, failed, rate, left
        )

    def finish(self) -> None:
        logger.info("%s", self.summary())
        status.report(status.BatchFinished(self._rows, self._last_row_seconds))

    def summary(self) -> str:
        sentences = [f"All {self.total} rows are written, and {self.failures.total()} failed{_listed(self.failures)}."]
        if self._cut_short:
            sentences.append(f"{self._cut_short.total()} answers were cut short{_listed(self._cut_short)}.")
        if self._repaired:
            sentences.append(f"{self._repaired} answers looped and were sampled again, as repetition_retries shows.")
        if self._rows:
            seconds = self._last_row_seconds
            sentences.append(
                f"This run answered {self._rows} rows in {seconds:.1f} seconds: "
                f"{self._pages / seconds:.2f} pages a second, and {self._rows / seconds:.2f} rows a second."
            )
        return " ".join(sentences)


def _listed(counts: Counter[str]) -> str:
    return f" ({', '.join(f'{name}: {number}' for name, number in counts.most_common())})" if counts else ""
