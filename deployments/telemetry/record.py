"""`Record`: what happened to one request, and when. It never holds a prompt, an image, a URL or a key."""

import time
import uuid
from collections.abc import Mapping, Sequence
from dataclasses import dataclass, field
from typing import Literal, NamedTuple

from engine.types import FinishReason, Output

StageName = Literal["read", "wait", "fetch", "prepare", "queue", "prefill", "generate", "resume"]


class Stage(NamedTuple):
    name: StageName
    start: float  # seconds after the request arrived
    end: float


class Inference(NamedTuple):
    """What the request asks of the model."""

    operation: str
    model: str  # the adapter's name, if it has one
    parameters: Mapping[str, float]  # the sampling options that the client set


@dataclass
class Record:
    route: str
    client_id: str | None = None  # X-Request-Id, which Serve's proxy makes up if the client sends none
    trace_headers: Mapping[str, str] = field(default_factory=dict)
    id: str = field(default_factory=lambda: uuid.uuid4().hex)
    arrived_ns: int = field(default_factory=time.time_ns)
    stages: list[Stage] = field(default_factory=list)  # those that have ended

    # This is the error's status, or 200 once the answer is complete. None means that the client left.
    status: int | None = None
    finish_reason: FinishReason | None = None
    inference: Inference | None = None  # None if it was refused first, or only counts tokens
    choices: int = 1  # answers to each prompt
    finish_reasons: dict[int, FinishReason] = field(default_factory=dict)  # by the answer's number
    cached_tokens: int = 0
    images: int = 0
    prompt_tokens: int = 0
    max_tokens: int = 0
    output_tokens: int = 0  # of all its answers
    # This is in tokens, discarded ones included. Answers are generated together, so it is also the number of steps.
    longest_answer: int = 0
    image_decode_seconds: float = 0.0
    replica: str | None = None
    resumes: int = 0
    repetition_stops: int = 0  # its answers that ended in a loop
    repetition_retries: int = 0
    discarded_tokens: int = 0  # those that the retries took back, which `output_tokens` leaves out

    def __post_init__(self) -> None:
        self._zero = time.perf_counter()
        self.stage: StageName = "read"

    def enter(self, stage: StageName) -> None:
        if stage != self.stage:
            self.end_stage()
            self.stage = stage

    def note_outputs(self, answer: int, outputs: Sequence[Output]) -> None:
        if outputs and answer % self.choices == 0:  # a prompt counts once
            self.cached_tokens += outputs[0].cached_tokens
        if outputs and (reason := outputs[-1].finish_reason):
            self.finish_reasons[answer] = reason

    def note_retry(self, discarded: int) -> None:
        self.repetition_retries += 1
        self.discarded_tokens += discarded
        self.output_tokens -= discarded

    def end_stage(self) -> None:
        self.stages.append(Stage(self.stage, self.duration, time.perf_counter() - self._zero))

    @property
    def duration(self) -> float:
        return self.stages[-1].end if self.stages else 0.0

    @property
    def first_token(self) -> float | None:
        return next((stage.start for stage in self.stages if stage.name == "generate"), None)

    def seconds(self, *names: StageName) -> float:
        return sum(stage.end - stage.start for stage in self.stages if stage.name in names)
