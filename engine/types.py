"""The plain data that flows between the ingress, the scheduler and the shards."""

from dataclasses import dataclass, field
from typing import Any, Literal, NamedTuple

import numpy as np
from numpy.typing import NDArray

from engine.errors import ContextOverflow

IntArray = NDArray[np.int32]
FinishReason = Literal["stop", "length", "error"]

SCRATCH_PAGE = 0  # takes the writes of padding and warm-up tokens; sequences own the pages from 1
SPECULATIVE_ROWS = 32  # drafts fill a step up to this many tokens


@dataclass(frozen=True)
class Sampling:
    """How to choose tokens and when to stop, with every default already filled in."""

    max_tokens: int
    temperature: float = 0.0  # 0 is greedy
    top_p: float = 1.0
    top_k: int = 0  # 0 keeps every token
    seed: int = 0
    repetition_penalty: float = 1.0
    presence_penalty: float = 0.0
    frequency_penalty: float = 0.0
    logit_bias: dict[int, float] = field(default_factory=dict)
    stop: tuple[str, ...] = ()
    stop_token_ids: frozenset[int] = frozenset()
    top_logprobs: int | None = None  # None: no log-probabilities; 0: only the chosen token's
    grammar: str | None = None  # in llguidance's form. Only tokens that it allows are sampled.
    skip_special_tokens: bool = True
    no_repeat_ngram_size: int = 0  # no run of so many tokens comes twice in the answer; 0 for off
    fallback_grammar: str | None = None  # a looser one, which takes over if `grammar` cannot be followed
    clip_max_tokens: bool = False  # whether a replica with less room lowers `max_tokens`, where it would refuse


@dataclass(frozen=True, eq=False)
class Image:
    """A picture, or the frames of a video that share tokens, resized to a whole number of tokens."""

    key: str  # a hash of the pixels and their shape, then the adapter's name and the cache salt
    pixels: NDArray[np.uint8]  # [height, width, 3], or [frames, height, width, 3]
    grid: tuple[int, int]  # rows and columns of tokens
    adapter: str | None = None  # which changes its features

    @property
    def num_tokens(self) -> int:
        return self.grid[0] * self.grid[1]


class Span(NamedTuple):
    """The run of prompt tokens that an image fills. A video has one for each pair of frames."""

    start: int
    image: Image

    @property
    def end(self) -> int:
        return self.start + self.image.num_tokens


class OutputShape(NamedTuple):
    """What the prompt and the grammar make an answer look like. The output parser goes by this."""

    reasoning: bool = False  # whether it begins inside the model's reasoning
    tool_calls: bool = False  # whether it may call tools
    fixed_form: bool = False  # whether it is of use only if its grammar ends it


@dataclass(frozen=True, eq=False)
class Request:
    id: str
    token_ids: IntArray  # [T]
    positions: IntArray  # [T, 3]: time, row, column
    spans: tuple[Span, ...]  # in order of `start`
    sampling: Sampling
    output_ids: tuple[int, ...] = ()  # the start of the answer, if another copy of the model wrote one
    alone: bool = False  # whether the steps up to its next token hold nothing else, so that a crash points to it
    adapter: str | None = None
    cache_salt: str | None = None  # a hash of the caller's. Only requests with the same one share cached work.
    priority: int = 0  # lower is served sooner, and preempted later
    output_shape: OutputShape = OutputShape()  # noqa: RUF009


class Placement(NamedTuple):
    """Rows `image_row` onward of an image's features replace `length` tokens of a step, from `row`."""

    key: str
    image_row: int
    row: int
    length: int


class NewRequest(NamedTuple):
    """What the sampler needs to know when a sequence starts, or starts again after preemption."""

    request_id: str
    sampling: Sampling
    prompt_ids: IntArray
    output_ids: list[int]
    request_index: int = 0  # the number by which plans name it until it is released
    adapter: str | None = None


class NewPages(NamedTuple):
    """A request_index's pages from index `first` on. The shards remember the earlier ones."""

    request_index: int
    first: int
    pages: list[int]


# A chunk is consecutive tokens of one sequence. Its columns: its request index, how many of its tokens come before,
# how many it has, and whether a token is sampled after its last.
REQUEST_INDEX, START, LENGTH, SAMPLES = range(4)


@dataclass(eq=False)
class StepPlan:
    """One step's work. Every shard gets the same plan, and carries out its fields in this order."""

    released: list[str] = field(default_factory=list)  # sequences that ended or were preempted
    admitted: list[NewRequest] = field(default_factory=list)
    free_images: list[str] = field(default_factory=list)
    encode_images: list[Image] = field(default_factory=list)
    new_pages: list[NewPages] = field(default_factory=list)
    chunks: IntArray = field(default_factory=lambda: np.empty((0, 4), np.int32))  # [S, 4]
    token_ids: IntArray = field(default_factory=lambda: np.empty(0, np.int32))  # [T]: the chunks', end to end
    positions: IntArray = field(default_factory=lambda: np.empty((0, 3), np.int32))  # [T, 3]
    placements: list[Placement] = field(default_factory=list)
    # Guesses at what follows a sequence's newest token, by request id. Each is a chunk, right after that token's.
    drafts: dict[str, list[int]] = field(default_factory=dict)
    # So many chunks, at the start, are each the token that the last step samples. `token_ids` has zeros for those.
    num_pending: int = 0

    @property
    def only_decodes(self) -> bool:
        return len(self.token_ids) == len(self.chunks) > 0 and not self.encode_images

    def __getstate__(self) -> dict[str, Any]:
        """Pickling a small array takes many times as long as pickling its bytes."""
        return vars(self) | {name: getattr(self, name).tobytes() for name in _ARRAY_SHAPES}

    def __setstate__(self, state: dict[str, Any]) -> None:
        arrays = {name: np.frombuffer(state[name], np.int32).reshape(shape) for name, shape in _ARRAY_SHAPES.items()}
        vars(self).update(state | arrays)


_ARRAY_SHAPES = {"chunks": (-1, 4), "token_ids": (-1,), "positions": (-1, 3)}


Logprobs = tuple[float, tuple[tuple[int, float], ...]]  # of the token that was sampled, and of the likeliest


class StepResult(NamedTuple):
    """By request id, in built-in types, which pickle several times faster than a class for each token."""

    # The accepted drafts, and one token more. That one is None if the logits were not finite, or with a problem.
    token_ids: dict[str, list[int | None]]
    logprobs: dict[str, list[Logprobs]]  # for each of those, if the request wants them
    problems: dict[str, str]  # of the request's own making
    vision_seconds: float = 0.0


class Output(NamedTuple):
    """One generated token, and the text that became final with it."""

    token_id: int | None  # None only with the finish reason "error"
    text: str  # with that reason: what was wrong with the request, or nothing if the logits were not finite
    logprob: float | None
    top_logprobs: tuple[tuple[int, float], ...]
    finish_reason: FinishReason | None
    cached_tokens: int = 0  # with an answer's first token: how much of the prompt came from the prefix cache


@dataclass(frozen=True)
class Limits:
    """What a started model can hold."""

    max_input_tokens: int
    max_total_tokens: int
    max_batch_prefill_tokens: int
    max_batch_size: int
    num_pages: int
    page_size: int
    prefix_caching: bool = False
    max_cached_image_tokens: int = 0
    speculate: int = 0

    @property
    def longest_row(self) -> int:
        """The most tokens that a request_index ever has. A dummy run's may be more than a request's."""
        return max(self.max_total_tokens, self.max_batch_prefill_tokens)

    def check(self, prompt_tokens: int, max_tokens: int) -> None:
        if prompt_tokens > self.max_input_tokens:
            raise self.overflow(
                f"The prompt has {prompt_tokens} tokens, images included, "
                f"but the limit is {self.max_input_tokens} (--max-input-tokens)."
            )
        if prompt_tokens + max_tokens > self.max_total_tokens:
            raise self.overflow(
                f"The prompt's {prompt_tokens} tokens and max_tokens of {max_tokens} make "
                f"{prompt_tokens + max_tokens}, but the limit is {self.max_total_tokens} (--max-total-tokens).",
                "max_tokens",
            )

    def overflow(self, problem: str, param: str = "messages") -> ContextOverflow:
        """LiteLLM knows an overflow by the words of the first sentence, and LangChain by those of the second."""
        purpose = " for the answer that it asks for" if param == "max_tokens" else ""
        opening = f"This model's maximum context length is {self.max_total_tokens} tokens."
        return ContextOverflow(f"{opening} The prompt is too long{purpose}. {problem}", param)


class Occupancy(NamedTuple):
    """What a scheduler holds at one moment."""

    running: int
    waiting: int
    prefill_tokens: int  # yet to be computed, of both; image tokens included
    vision_tokens: int  # of the images among those that are yet to be encoded
    pages_used: int
    pages_wanted: int  # by the waiting requests


class InUse(NamedTuple):
    """What a started model runs on."""

    kernels: str
    graph_sizes: list[int]
    fell_back: bool  # whether a kernel or a graph failed its check


def pages_for(tokens: int, page_size: int) -> int:
    return -(-tokens // page_size)
