"""How many replicas the server that this one replaces has, so that a new cluster can take all its traffic at once."""

import logging
from typing import NamedTuple

import httpx

logger = logging.getLogger(__name__)

_ASK_SECONDS = 10


class Counts(NamedTuple):
    replicas: int = 0
    ingresses: int = 0


def previous_counts(url: str | None) -> Counts:
    """Both are 0 if there is no such server, as at the first deployment."""
    if not url:
        return Counts()
    from prometheus_client.parser import text_string_to_metric_families

    try:
        reply = httpx.get(f"{url.rstrip('/')}/metrics", timeout=_ASK_SECONDS, trust_env=False).raise_for_status()
        values = {s.name: s.value for family in text_string_to_metric_families(reply.text) for s in family.samples}
        replicas, ingresses = (int(values[f"qwen2vl_{kind}_replicas"]) for kind in ("model", "ingress"))
    except (httpx.HTTPError, httpx.InvalidURL, ValueError, KeyError) as error:
        logger.info("No server answers at --previous-server-url (%s), so this one starts small.", type(error).__name__)
        return Counts()
    logger.info("The previous server has %d model replica(s) and %d ingress(es).", replicas, ingresses)
    # Even if that model is scaled to zero, one replica must show that this one loads before the traffic moves.
    return Counts(max(1, replicas), ingresses)


def initial_replicas(previous: int, bounds: tuple[int, int]) -> int | None:
    """None leaves it to Serve, which starts the minimum or keeps the number that it has."""
    return min(max(previous, bounds[0]), bounds[1]) if previous else None
