"""This project's log lines. Ray forwards an actor's standard error to the terminal that started it."""

import logging


def configure_logging() -> None:
    handler = logging.StreamHandler()
    handler.setFormatter(logging.Formatter("%(levelname)s %(asctime)s qwen2vl -- %(message)s"))
    for package in ("engine", "deployments"):
        logger = logging.getLogger(package)
        logger.handlers, logger.propagate = [handler], False
        logger.setLevel(logging.INFO)
