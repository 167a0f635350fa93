import os
import shlex

import pytest

from deployments.cli import parser


@pytest.fixture
def launch(monkeypatch):
    """Runs `qwen2vl serve` up to its settings. Returns those, and what it logged."""

    def run(line="", **variables):
        settings, logged = [], []
        monkeypatch.setattr(os, "environ", variables)
        monkeypatch.setattr(parser, "configure_logging", lambda: None)
        monkeypatch.setattr(parser.logger, "warning", logged.append)
        monkeypatch.setattr(parser, "_serve", lambda args: settings.append(parser._settings(args)))
        parser.main(["serve", *shlex.split(line)])
        return settings[0], logged

    return run
