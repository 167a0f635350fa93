"""Reports progress as whole log lines, because Ray forwards lines from an actor but not a progress bar."""

import logging
import time

logger = logging.getLogger(__name__)

INTERVAL_SECONDS = 3.0


class ProgressLog:
    def __init__(self) -> None:
        self._last = time.monotonic()

    def report(self, message: str, *args: object) -> None:
        if time.monotonic() - self._last >= INTERVAL_SECONDS:
            self._last = time.monotonic()
            logger.info(message, *args)
