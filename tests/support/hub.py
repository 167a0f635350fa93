"""Pointing this process, and those that it starts, at a pretend Hub."""

from contextlib import contextmanager

from huggingface_hub import constants, hf_api

from engine.checkpoint import files
from engine.checkpoint.hub import retries, snapshot
from scripts.models.mock_hub import MockHub


@contextmanager
def using_a_mock_hub(monkeypatch, home):
    with MockHub() as hub:
        variables = hub.environment(home)
        for name, value in variables.items():
            monkeypatch.setenv(name, value)
        for name in (retries.VARIABLE, "KUBERNETES_SERVICE_HOST"):
            monkeypatch.delenv(name, raising=False)
        # The Hub's client read its variables when it was imported.
        for name in ("HF_HOME", "HF_HUB_CACHE", "HF_TOKEN_PATH"):
            monkeypatch.setattr(constants, name, variables[name])
        template = constants.HUGGINGFACE_CO_URL_TEMPLATE.replace(constants.ENDPOINT, hub.url)
        monkeypatch.setattr(constants, "HUGGINGFACE_CO_URL_TEMPLATE", template)
        monkeypatch.setattr(constants, "ENDPOINT", hub.url)
        monkeypatch.setattr(hf_api.api, "endpoint", hub.url)
        monkeypatch.setattr(constants, "HF_HUB_OFFLINE", False)
        monkeypatch.setattr(constants, "HF_HUB_DISABLE_TELEMETRY", True)
        as_a_new_process(hub)
        yield hub


def as_a_new_process(hub):
    """Forgets what is kept only in memory, and the Hub's requests so far."""
    files._pinned_once.cache_clear()
    snapshot._notes.cache_clear()
    hub.requests.clear()
