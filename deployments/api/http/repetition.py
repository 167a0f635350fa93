"""The request fields that end and repair loops, and what a reply says of them. They are the same in every format."""

from typing import Annotated, Any, Literal, NotRequired, Self

from pydantic import BeforeValidator, Field, model_validator
from typing_extensions import TypedDict  # before Python 3.12, pydantic can describe only this one

from deployments.api.http.body import ApiObject, refusal
from engine.output.events import Finish
from engine.output.repair import RETRIES_IN_A_STREAM
from engine.prompt.repetition import MAX_RETRIES


class RepetitionPattern(ApiObject):
    max_pattern_size: int = 0
    """The longest pattern to look for, in tokens. 0 turns detection off."""
    min_pattern_size: int = 0
    """The shortest. 0 means 1."""
    min_count: int = 0
    """How many copies in a row end the answer. It must be at least 2."""


def _auto_or_pattern(value: Any) -> Any:
    """Checked here, since a union's own errors would name its members as if they were fields."""
    if not (value == "auto" or isinstance(value, dict | list | RepetitionPattern)):
        raise ValueError('Input should be "auto" or an object')
    return value if value == "auto" else RepetitionPattern.model_validate(value)


class RepetitionFields(ApiObject):
    repetition_detection: Annotated[RepetitionPattern | Literal["auto"] | None, BeforeValidator(_auto_or_pattern)] = (
        None
    )
    """End an answer that repeats itself. "auto" needs no tuning, and an object sets vLLM's rule."""
    repetition_retries: int = Field(0, ge=0, le=MAX_RETRIES)
    """How many times to go back to where a loop began and sample again, warmer. It implies "auto". Not in a stream."""

    @model_validator(mode="after")
    def _no_retries_in_a_stream(self) -> Self:
        if self.repetition_retries and getattr(self, "stream", False):
            raise refusal("repetition_retries", f"It {RETRIES_IN_A_STREAM}")
        return self

    def repetition_options(self) -> dict[str, Any]:
        """Keyword arguments for `Options`."""
        return self.model_dump(include=set(RepetitionFields.model_fields))


class Repairs(TypedDict):
    repetition_retries: NotRequired[int]
    discarded_tokens: NotRequired[int]


def repairs(finish: Finish) -> Repairs:
    """The retries that an answer took, and the tokens that they took back. It is empty if there were none."""
    return {"repetition_retries": finish.retries, "discarded_tokens": finish.discarded_tokens} if finish.retries else {}
