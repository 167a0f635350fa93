"""This project's log lines. Ray forwards an actor's standard error to the terminal that started it."""

import json
import logging
from datetime import UTC, datetime


class _Text(logging.Formatter):
    def formatMessage(self, record: logging.LogRecord) -> str:
        # Values are quoted as in JSON, so that no text from a client can end the line or fake a field.
        fields = (f" {name}={json.dumps(value)}" for name, value in getattr(record, "fields", {}).items())
        return super().formatMessage(record) + "".join(fields)


class _Json(logging.Formatter):
    def format(self, record: logging.LogRecord) -> str:
        time = datetime.fromtimestamp(record.created, UTC).isoformat(timespec="milliseconds")
        line = {"timestamp": time, "level": record.levelname, "logger": record.name, "message": record.getMessage()}
        if record.exc_info:
            line["exception"] = self.formatException(record.exc_info)
        return json.dumps(line | getattr(record, "fields", {}))


def configure_logging(as_json: bool = False) -> None:
    """A line's `extra={"fields": {...}}` are written after its message."""
    handler = logging.StreamHandler()
    handler.setFormatter(_Json() if as_json else _Text("%(levelname)s %(asctime)s qwen2vl -- %(message)s"))
    for package in ("engine", "deployments"):
        logger = logging.getLogger(package)
        logger.handlers, logger.propagate = [handler], False
        logger.setLevel(logging.INFO)
