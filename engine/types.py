"""The plain data that flows between the ingress, the scheduler and the shards."""

from dataclasses import dataclass, field
from typing import Any, Literal, NamedTuple

import numpy as np
from numpy.typing import NDArray

from engine.errors import ContextOverflow

IntArray = NDArray[np.int32]
Features = NDArray[Any]  # [tokens, feature size]. NumPy has no bfloat16, so its bits are held as int16.
FinishReason = Literal["stop", "length", "repetition", "error"]
PoolingTask = Literal["embed", "rerank", "token-embed"]
Task = Literal["generate"] | PoolingTask

SCRATCH_PAGE = 0  # takes the writes of padding and warm-up tokens; sequences own the pages from 1
SPECULATIVE_ROWS = 32  # draft tokens are added only while a step has at most this many tokens
ENCODER_PASS_TOKENS = 4096  # a disaggregated encoder takes a request's smaller images together, up to this many tokens

# A chunk of tokens reads its recurrent state from a slot of the state pool, and writes the new state to a slot. These
# stand in for a slot's number.
FRESH = -1  # as a source: the state of a sequence with no tokens, which is all zeros
CONTINUED = -2  # as a source: the state in which the chunk before it, in the same step, ended
DISCARDED = -1  # as a target: the new state is not kept


class LoopRule(NamedTuple):
    """An answer is in a loop if it ends with `min_count` copies of one pattern, and they fill `min_length` tokens."""

    min_period: int  # the pattern's length in tokens
    max_period: int
    min_count: int
    min_length: int = 0

    def length(self, period: int) -> int:
        """The tokens that a pattern of this length must fill."""
        return max(self.min_length, self.min_count * period)


class Loop(NamedTuple):
    start: int  # the index, in the answer, of the first token of the pattern's first copy
    period: int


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
    grammar: str | None = None  # in llguidance's format; only tokens that it allows are sampled
    skip_special_tokens: bool = True
    no_repeat_ngram_size: int = 0  # no n-gram of this size may appear twice in the answer; 0 turns this off
    fallback_grammar: str | None = None  # a looser one, which takes over if `grammar` cannot be followed
    clip_max_tokens: bool = False  # whether a replica with too little room lowers `max_tokens` instead of refusing
    prompt_logprobs: int | None = None  # like `top_logprobs`, but for the prompt's tokens
    min_p: float = 0.0  # tokens less likely than this share of the likeliest one are dropped
    min_tokens: int = 0  # until the answer has so many, no token or stop string ends it
    eos_token_ids: frozenset[int] = frozenset()  # the model's own end tokens, whether or not they stop this answer
    allowed_token_ids: tuple[int, ...] = ()  # if there are any, no others are sampled
    bad_words: tuple[tuple[int, ...], ...] = ()  # runs of tokens that the answer may not hold
    include_stop: bool = False  # whether the stop string or the stop token stays in the text
    thinking_budget: int | None = None  # after so many tokens, a thought that is still open is closed
    thinking_end_ids: tuple[int, ...] = ()  # the tokens that close it
    loop_rule: LoopRule | None = None  # an answer that meets it ends with the finish reason "repetition"
    repetition_retries: int = 0  # how many times `engine.output.repair` may then sample it again


@dataclass(frozen=True, eq=False)
class Image:
    """A picture, or the frames of a video that share tokens, resized to a whole number of tokens."""

    key: str  # a hash of the pixels and their shape, then the adapter's name and the cache salt
    pixels: NDArray[np.uint8]  # [height, width, 3], or [frames, height, width, 3]
    grid: tuple[int, int]  # rows and columns of tokens
    adapter: str | None = None  # the LoRA adapter, which changes the image's features
    features: Features | None = None  # in a plan, in place of the pixels, if a disaggregated encoder made them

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


class ToolCall(NamedTuple):
    name: str
    arguments: Any = ""  # JSON text. In a call that is sent back, it may also be the object itself.
    id: str | int | None = None


class ValueType(NamedTuple):
    """What the bare text of an argument may stand for, in a call in the XML notation."""

    kinds: frozenset[str] = frozenset("string null true false integer fraction array object".split())
    texts: frozenset[str] = frozenset()  # strings that the schema lists, which are strings whatever they look like
    streams_json: bool = False  # whether every grammar holds it to JSON, so that it can be passed on as it comes


class ArgumentTypes(NamedTuple):
    listed: dict[str, ValueType]  # by key
    other: ValueType = ValueType()


class OutputShape(NamedTuple):
    """What the prompt and the grammar make an answer look like. The output parser goes by this."""

    reasoning: bool = False  # whether it begins inside the model's reasoning
    tool_calls: bool = False  # whether it may call tools
    fixed_form: bool = False  # whether it is usable only if it runs to the end of its grammar
    xml_tools: dict[str, ArgumentTypes] | None = None  # by each tool's name, if calls are in the XML notation


@dataclass(frozen=True)
class StoredAdapter:
    """One load of a LoRA adapter while serving: a checked copy of its files, which never changes."""

    name: str
    folder: str  # its last part is unique to this load
    sha256: str  # of its config and its weights
    rank: int
    source: str  # the folder or the Hub commit that it was copied from
    created: int  # a Unix time

    @property
    def key(self) -> str:
        """What caches and routing know it by, so that a name that is loaded again shares nothing with its old self."""
        return f"{self.name}@{self.folder.rpartition('/')[2]}"


class AdapterLoad(NamedTuple):
    slot: int
    adapter: StoredAdapter


@dataclass(frozen=True, eq=False)
class Request:
    id: str
    token_ids: IntArray  # [T]
    positions: IntArray  # [T, 3]: time, row, column
    spans: tuple[Span, ...]  # in order of `start`
    sampling: Sampling
    output_ids: tuple[int, ...] = ()  # the start of the answer, if another copy of the model wrote one
    alone: bool = False  # whether it runs alone until its next token, so that a crash can be blamed on it
    adapter: str | None = None  # the name of one of --lora-adapters, or the key of `stored_adapter`
    cache_salt: str | None = None  # a hash of the caller's salt; only requests with the same one share cached work
    priority: int = 0  # lower is served sooner, and preempted later
    output_shape: OutputShape = OutputShape()  # noqa: RUF009
    branch_points: tuple[int, ...] = ()  # token indices at which later prompts are likely to part from this one
    stored_adapter: StoredAdapter | None = None


class Placement(NamedTuple):
    """Copy `length` rows of an image's features, from `image_row` on, over the step's tokens from `row` on."""

    key: str
    image_row: int
    row: int
    length: int


class NewRequest(NamedTuple):
    """What the shards need to know when a sequence starts, or starts again after preemption."""

    request_id: str
    sampling: Sampling
    prompt_ids: IntArray
    output_ids: list[int]
    request_index: int = 0  # its place in the batch, by which plans refer to it until it is released
    adapter: str | None = None


class NewPages(NamedTuple):
    """A request's pages from index `first` on. The shards remember the earlier ones."""

    request_index: int
    first: int
    pages: list[int]


class Readout(NamedTuple):
    """Rows of a step, all of one prompt, from whose hidden states something other than a next token is wanted."""

    request_id: str
    request_index: int
    row: int
    length: int
    next_ids: list[int]  # for log-probabilities: the token after each row. It is empty for a pooling model.
    top_logprobs: int


# A chunk is a run of consecutive tokens of one sequence. These are its columns: the sequence's request index, the index
# of the chunk's first token, its length, and whether a token is sampled after its last one.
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
    token_ids: IntArray = field(default_factory=lambda: np.empty(0, np.int32))  # all chunks, concatenated
    positions: IntArray = field(default_factory=lambda: np.empty((0, 3), np.int32))  # [T, 3]
    placements: list[Placement] = field(default_factory=list)
    # Draft tokens by request id. Each is a chunk of its own, right after the chunk of the sequence's newest token.
    drafts: dict[str, list[int]] = field(default_factory=dict)
    # The first `num_pending` chunks are tokens that the previous step is still sampling. Their `token_ids` are zero.
    num_pending: int = 0
    # [S, 2]: the source and the target of each chunk's recurrent state. If it is empty, all are FRESH and DISCARDED.
    states: IntArray = field(default_factory=lambda: np.empty((0, 2), np.int32))
    readouts: list[Readout] = field(default_factory=list)
    # The rest is for the MTP head. After this step it drafts `draft_length` tokens for each of these requests.
    to_draft: dict[str, int] = field(default_factory=dict)  # request indices by request id
    draft_length: int = 0
    following_token: int = 0  # the token after the step's last one, if that one samples nothing

    @property
    def only_decodes(self) -> bool:
        return len(self.token_ids) == len(self.chunks) > 0 and not self.encode_images

    def __getstate__(self) -> dict[str, Any]:
        """Pickling a small array takes many times as long as pickling its bytes."""
        return vars(self) | {name: getattr(self, name).tobytes() for name in _ARRAY_SHAPES}

    def __setstate__(self, state: dict[str, Any]) -> None:
        arrays = {name: np.frombuffer(state[name], np.int32).reshape(shape) for name, shape in _ARRAY_SHAPES.items()}
        vars(self).update(state | arrays)


_ARRAY_SHAPES = {"chunks": (-1, 4), "token_ids": (-1,), "positions": (-1, 3), "states": (-1, 2)}


Logprobs = tuple[float, tuple[tuple[int, float], ...]]  # the sampled token's, and the top tokens' by id


class StepResult(NamedTuple):
    """A step's results by request id. They are built-in types, which pickle several times faster than classes."""

    # The accepted draft tokens and one more, which is None if the logits were not finite or the request has a problem.
    token_ids: dict[str, list[int | None]]
    logprobs: dict[str, list[Logprobs]]  # one for each token, if the request asks for them
    problems: dict[str, str]  # errors that the request itself caused, such as a grammar that is too costly
    vision_seconds: float = 0.0
    drafts: dict[str, list[int]] | None = None  # the MTP head's guesses at the tokens after these
    readouts: dict[str, bytes] | None = None  # the float32 rows of each of the plan's readouts


class Output(NamedTuple):
    """One generated token, and the text that became final with it."""

    token_id: int | None  # None with the finish reason "error", and in a pooling model's only output
    text: str  # after an error, the problem with the request, or empty if the logits were not finite
    logprob: float | None
    top_logprobs: tuple[tuple[int, float], ...]
    finish_reason: FinishReason | None
    cached_tokens: int = 0  # on an answer's first token only: prompt tokens that came from the prefix cache
    stop_string: str | None = None  # on the last token only: the stop string that ended the answer
    readout: bytes | None = None  # on the last token only: see `engine.output.readouts`
    loop: tuple[int, int] | None = None  # with the finish reason "repetition": a `Loop`'s start and period
    discarded: tuple[int, ...] = ()  # on the last token only: how many tokens each retry after a loop took back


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
    num_states: int = 0  # slots in the pool of recurrent states; 0 if the model has no recurrent layers
    mtp_head: bool = False  # whether drafts come from the checkpoint's MTP head, and not from n-grams
    task: Task = "generate"
    lora_slots: int = 0  # for adapters that are loaded while serving

    @property
    def longest_row(self) -> int:
        """The most tokens that one sequence can have. A dummy run may be longer than any request."""
        return max(self.max_total_tokens, self.max_batch_prefill_tokens)

    def check(self, prompt_tokens: int, max_tokens: int) -> None:
        if prompt_tokens > self.max_input_tokens:
            raise self.overflow(
                f"The prompt has {prompt_tokens} tokens, images included, "
                f"but the limit is {self.max_input_tokens} (--max-input-tokens).",
                counts=(prompt_tokens, None, self.max_input_tokens),
            )
        if prompt_tokens + max_tokens > self.max_total_tokens:
            raise self.overflow(
                f"The prompt's {prompt_tokens} tokens and max_tokens of {max_tokens} make "
                f"{prompt_tokens + max_tokens}, but the limit is {self.max_total_tokens} (--max-total-tokens).",
                "max_tokens",
                (prompt_tokens, max_tokens, self.max_total_tokens),
            )

    def overflow(
        self, problem: str, param: str = "messages", counts: tuple[int, int | None, int] | None = None
    ) -> ContextOverflow:
        """LiteLLM recognizes an overflow by the first sentence's wording, and LangChain by the second's."""
        purpose = " for the answer that it asks for" if param == "max_tokens" else ""
        opening = f"This model's maximum context length is {self.max_total_tokens} tokens."
        error = ContextOverflow(f"{opening} The prompt is too long{purpose}. {problem}", param)
        error.problem, error.counts = problem, counts
        return error


class Occupancy(NamedTuple):
    """What a scheduler holds at one moment."""

    running: int
    waiting: int
    prefill_tokens: int  # still to be computed, for running and waiting requests; includes image tokens
    vision_tokens: int  # those of them that belong to images that are not encoded yet
    pages_used: int
    pages_wanted: int  # pages that the waiting requests need
    states_used: int = 0  # by running sequences and their drafts
    snapshots: int = 0


class InUse(NamedTuple):
    """What a started model runs on."""

    kernels: str
    graph_sizes: list[int]
    fell_back: bool  # whether a kernel or a graph failed its check


def pages_for(tokens: int, page_size: int) -> int:
    return -(-tokens // page_size)
