"""Reports progress as whole log lines, because Ray forwards lines from an actor but not a progress bar."""

import logging
import time
from typing import Any

from huggingface_hub.utils.tqdm import tqdm

logger = logging.getLogger(__name__)

INTERVAL_SECONDS = 3.0


class ProgressLog:
    def __init__(self) -> None:
        self._last = time.monotonic()

    def report(self, message: str, *args: object) -> None:
        if time.monotonic() - self._last >= INTERVAL_SECONDS:
            self._last = time.monotonic()
            logger.info(message, *args)


class DownloadProgress(tqdm):
    def __init__(self, *args: Any, **kwargs: Any) -> None:
        self._progress = ProgressLog()
        super().__init__(*args, **kwargs | {"disable": False, "leave": False})

    def display(self, *args: Any, **kwargs: Any) -> None:
        # The Hub's client keeps two bars of bytes. Only the one for bytes written has an exact total.
        if self.unit == "B" and self.total and not self.desc.startswith("Download"):
            self._progress.report("Downloading: %.0f of %.0f MB", self.n / 1e6, self.total / 1e6)
