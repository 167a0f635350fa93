"""How many replicas the server that this one replaces has, so that a new cluster can take all its traffic at once."""

import logging
import time
from typing import NamedTuple

import httpx

logger = logging.getLogger(__name__)

_ATTEMPTS, _ASK_SECONDS, _PAUSE_SECONDS = 6, 10, 5.0


class Counts(NamedTuple):
    replicas: int = 0
    ingresses: int = 0


def previous_counts(url: str | None) -> Counts:
    """Both are 0 if there is no such server, as at the first deployment."""
    if not url:
        return Counts()
    for attempts_left in reversed(range(_ATTEMPTS)):
        try:
            replicas, ingresses = _ask(url)
            break
        except (httpx.ConnectError, httpx.InvalidURL):
            logger.info("There is no server at --previous-server-url, so this one starts with its fewest replicas.")
            return Counts()
        except (httpx.HTTPError, ValueError, KeyError) as error:  # it is likeliest to be busy when it is largest
            if not attempts_left:
                problem = "The server at --previous-server-url gave no count of its replicas (%s)"
                logger.warning(f"{problem}, so this one starts with its fewest.", type(error).__name__)
                return Counts()
            time.sleep(_PAUSE_SECONDS)
    logger.info("The previous server has %d model replica(s) and %d ingress(es).", replicas, ingresses)
    # Even if that model is scaled to zero, one replica must show that this one loads before the traffic moves.
    return Counts(max(1, replicas), ingresses)


def _ask(url: str) -> Counts:
    from prometheus_client.parser import text_string_to_metric_families

    reply = httpx.get(f"{url.rstrip('/')}/metrics", timeout=_ASK_SECONDS, trust_env=False).raise_for_status()
    values = {s.name: s.value for family in text_string_to_metric_families(reply.text) for s in family.samples}
    return Counts(*(int(values[f"qwen2vl_{kind}_replicas"]) for kind in ("model", "ingress")))


def initial_replicas(previous: int, bounds: tuple[int, int]) -> int | None:
    """None leaves it to Serve, which starts the minimum or keeps the number that it has."""
    return min(max(previous, bounds[0]), bounds[1]) if previous else None
