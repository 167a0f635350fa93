"""What a failed call to the Hub means, and how long it is tried again."""

import errno
import logging
import math
import os
import random
import time
from collections.abc import Callable
from contextlib import suppress
from email.utils import parsedate_to_datetime
from typing import Any, Literal, TypeVar

from huggingface_hub import constants

from engine.errors import SetupError

logger = logging.getLogger(__name__)

T = TypeVar("T")
VARIABLE = "QWEN2VL_HUB_RETRY_SECONDS"
BRIEF_SECONDS = 4.0  # the patience where there is a cached copy to use, or seemingly no network
_USUAL_SECONDS = 600.0
_FIRST_PAUSE, _LONGEST_PAUSE = 1.0, 60.0
_DISK_ERRORS = (errno.ENOSPC, errno.EDQUOT, errno.EACCES, errno.EPERM, errno.EROFS)

Kind = Literal["refused", "busy", "unreachable"]


class HubError(SetupError):
    """A refusal is final. A busy Hub has taken the connection, which an unreachable one has not."""

    def __init__(self, message: str, kind: Kind = "refused", retry_after: float = 0.0) -> None:
        super().__init__(message)
        self.kind, self.retry_after = kind, retry_after


class NoSuchRevision(HubError):
    pass


def is_busy(status: int) -> bool:
    return status in (408, 429) or status >= 500


def asked_to_wait(response: Any) -> float:
    """The seconds that a response asks for, in Retry-After or in the Hub's own RateLimit header."""
    from huggingface_hub.utils import parse_ratelimit_headers

    if (limit := parse_ratelimit_headers(response.headers)) and not limit.remaining:
        return limit.reset_in_seconds
    text = response.headers.get("Retry-After", "").strip()
    with suppress(ValueError):
        return int(text) if text.isdigit() else max(0.0, parsedate_to_datetime(text).timestamp() - time.time())
    return 0.0


def explain(error: BaseException, repo: str, revision: str) -> HubError:
    """Turns whatever the Hub's client raised into our own error. A message of a lasting fault is a whole sentence."""
    from huggingface_hub import errors  # it imports an HTTP library, which a start from the cache does without

    if isinstance(error, HubError):
        return error
    if isinstance(error, errors.LocalEntryNotFoundError) and error.__cause__:
        error = error.__cause__
    text = " ".join(str(error).split()).rstrip(".") or type(error).__name__
    response = error.response if isinstance(error, errors.HfHubHTTPError) else None
    status = response.status_code if response else 0
    if isinstance(error, errors.GatedRepoError):
        return HubError(f"{repo} is gated: accept its terms on its Hub page, and set HF_TOKEN.")
    # The Hub's client takes a 401 for a missing repository only over HTTPS, which a mirror may not use.
    if isinstance(error, errors.RepositoryNotFoundError) or (status == 401 and "Invalid credentials" not in text):
        return HubError(
            f"{repo} is not a folder, nor on the Hub: check the spelling, or set HF_TOKEN if it is private."
        )
    if isinstance(error, errors.RevisionNotFoundError):
        return NoSuchRevision(f"{repo} has no revision {revision} on the Hub.")
    if is_busy(status):
        return HubError(f"it answered {status}", "busy", asked_to_wait(response))
    if status:
        return HubError(f"The Hugging Face Hub refused to give {repo}: {text}.")
    if isinstance(error, OSError) and error.errno in _DISK_ERRORS:
        return HubError(f"{repo} cannot be saved in the Hub's cache, {constants.HF_HUB_CACHE}: {error.strerror}.")
    if isinstance(error, errors.SafetensorsParsingError):
        return HubError(f"{repo} has a damaged file: {text}.")
    # By name, since these belong to whichever HTTP library the Hub's client uses.
    connected = type(error).__name__ in ("ReadTimeout", "ReadError", "RemoteProtocolError")
    return HubError(text, "busy" if connected else "unreachable")


class Retries:
    """Backs off, with jitter so that many pods do not ask together, until nothing has been gained for a while."""

    def __init__(self, repo: str, revision: str, seconds: float | None = None) -> None:
        self._repo, self._revision = repo, revision
        self.seconds = min(_patience(), math.inf if seconds is None else seconds)
        # On a cluster, a name that does not resolve is a passing fault. At a desk it means that there is no network.
        self._expects_network = bool(os.environ.get(VARIABLE) or os.environ.get("KUBERNETES_SERVICE_HOST"))
        self._since, self._pause = time.monotonic(), _FIRST_PAUSE

    def gained(self) -> None:
        """Starts the count again, since some of the work has been done."""
        self._since, self._pause, self._expects_network = time.monotonic(), _FIRST_PAUSE, True

    @property
    def seconds_left(self) -> float:
        return self._since + self.seconds - time.monotonic()

    def call(self, attempt: Callable[[], T]) -> T:
        while True:
            try:
                return attempt()
            except Exception as error:  # the Hub's client raises its own errors, its HTTP library's, and OSError
                failure = explain(error, self._repo, self._revision)
            if failure.kind == "refused":
                raise failure
            self._expects_network |= failure.kind == "busy"
            spent = time.monotonic() - self._since
            left = (self.seconds if self._expects_network else min(self.seconds, BRIEF_SECONDS)) - spent
            if left <= failure.retry_after:
                raise HubError(self._last_word(failure, spent), failure.kind)
            pause = max(failure.retry_after, min(left, self._pause * random.uniform(0.5, 1)))
            logger.warning(
                "The Hub did not give %s: %s. Trying again in %.0f s, and for up to %.0f s.",
                *(self._repo, failure, pause, left),
            )
            time.sleep(pause)
            self._pause = min(2 * self._pause, _LONGEST_PAUSE)

    def _last_word(self, failure: HubError, spent: float) -> str:
        wait = f", and asked for a wait of {failure.retry_after:.0f} s" if failure.retry_after else ""
        return (
            f"{self._repo} is not a folder, and fetching it from the Hugging Face Hub failed for {spent:.0f} s: "
            f"{failure}{wait}."
        )


def _patience() -> float:
    text = os.environ.get(VARIABLE) or _USUAL_SECONDS
    with suppress(ValueError):
        if (seconds := float(text)) >= 0:
            return seconds
    raise SetupError(f"{VARIABLE} is {text!r}, but must be a number of seconds.")
