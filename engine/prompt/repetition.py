"""Reads a request's `repetition_detection` into the rule that the scheduler applies."""

from collections.abc import Mapping
from typing import Literal

from engine.errors import RequestError
from engine.types import LoopRule

RepetitionDetection = Mapping[str, int] | Literal["auto"]

MAX_RETRIES = 8
# A table's equal cells and a line of dots are short patterns that come many times, so a count cannot tell them from a
# loop. Their length can: a row's label or a page number soon interrupts them, and nothing interrupts a loop.
AUTO = LoopRule(min_period=1, max_period=1024, min_count=6, min_length=400)

_NAME = "repetition_detection"
_KEYS = ("min_pattern_size", "max_pattern_size", "min_count")


def loop_rule(detection: RepetitionDetection | None, retries: int | None) -> LoopRule | None:
    """Returns None if detection is off. A mapping is checked as vLLM checks its `RepetitionDetectionParams`."""
    if detection is None:
        return AUTO if retries else None
    if detection == "auto":
        return AUTO
    if not isinstance(detection, Mapping) or not all(k in _KEYS and type(v) is int for k, v in detection.items()):
        raise RequestError(f'{_NAME} must be "auto", or have the integers {", ".join(_KEYS)}.', _NAME)
    shortest, longest, count = (detection.get(key, 0) for key in _KEYS)
    if not 0 <= shortest <= longest:
        raise RequestError(f"{_NAME} needs 0 <= min_pattern_size <= max_pattern_size.", _NAME)
    if longest and count < 2:
        raise RequestError(f"{_NAME} needs a min_count of at least 2, unless max_pattern_size is 0.", _NAME)
    if retries and not longest:
        raise RequestError(f"repetition_retries needs {_NAME}, which a max_pattern_size of 0 turns off.", _NAME)
    return LoopRule(max(1, shortest), longest, count) if longest else None
