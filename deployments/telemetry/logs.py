"""This project's log lines. Ray forwards an actor's standard error to the terminal that started it."""

import io
import json
import logging
import os
import sys
from datetime import UTC, datetime


class _Text(logging.Formatter):
    def formatMessage(self, record: logging.LogRecord) -> str:
        # Values are quoted as in JSON, so that no text from a client can end the line or fake a field.
        fields = (f" {name}={json.dumps(value)}" for name, value in getattr(record, "fields", {}).items())
        return super().formatMessage(record) + "".join(fields)


class _Json(logging.Formatter):
    def format(self, record: logging.LogRecord) -> str:
        line = {"timestamp": _now(), "level": record.levelname, "logger": record.name, "message": record.getMessage()}
        if record.exc_info:
            line["exception"] = self.formatException(record.exc_info)
        return json.dumps(line | getattr(record, "fields", {}))


class _JsonLines(io.TextIOWrapper):
    """Wraps each line that is not a JSON object in one."""

    _unfinished = ""

    def write(self, text: str) -> int:
        *lines, self._unfinished = (self._unfinished + text).split("\n")
        for line in filter(None, lines):
            ours = line.startswith('{"') and line.endswith("}")
            super().write((line if ours else json.dumps({"timestamp": _now(), "message": line})) + "\n")
        return len(text)


def _now() -> str:
    return datetime.now(UTC).isoformat(timespec="milliseconds")


def write_only_json() -> None:
    """Call this in the process that starts Ray, before it imports Ray.

    Serve writes plain text to a terminal whatever it is told, so those lines are wrapped here.
    """
    os.environ.update(RAY_DISABLE_WORKER_LOG_PREFIX="1", RAY_BACKEND_LOG_JSON="1")
    sys.stdout = _JsonLines(sys.stdout.buffer, "utf-8", line_buffering=True)
    sys.stderr = _JsonLines(sys.stderr.buffer, "utf-8", line_buffering=True)
    configure_logging(as_json=True)


def configure_logging(as_json: bool = False) -> None:
    """A line's `extra={"fields": {...}}` are written after its message."""
    handler = logging.StreamHandler()
    handler.setFormatter(_Json() if as_json else _Text("%(levelname)s %(asctime)s qwen2vl -- %(message)s"))
    for package in ("engine", "deployments"):
        logger = logging.getLogger(package)
        logger.handlers, logger.propagate = [handler], False
        logger.setLevel(logging.INFO)
