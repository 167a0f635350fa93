"""Structured output: computes each grammar's token mask on rank 0, in threads, while the model runs."""

import time
from collections.abc import Callable, Collection, Sequence
from concurrent.futures import Future, ThreadPoolExecutor, wait
from functools import cached_property
from typing import TYPE_CHECKING, NamedTuple

import numpy as np
import torch

from engine.checkpoint.files import Checkpoint
from engine.checkpoint.spec import ModelSpec
from engine.errors import RequestError
from engine.kernels.contract import NOT_FINITE
from engine.kernels.transfer import upload
from engine.types import NewRequest
from engine.vocabulary import Vocabulary

if TYPE_CHECKING:
    from llguidance import LLMatcher, LLTokenizer

# llguidance's own limits miss some costly grammars, and every request in a step waits for the slowest mask.
_PATIENCE_SECONDS = 3.0  # the longest that a step waits for its masks
_CPU_SECONDS = 1.0  # the most CPU time that a request may use in one burst
_CPU_SECONDS_PER_TOKEN = 0.025  # the most that it may use on average
_MOST_THREADS = 1024  # started as needed, so that no mask queues behind one that is stuck
_TOO_COSTLY = "it takes too long to compute"


class Masks(NamedTuple):
    rows: list[int]
    bits: list[bytes]  # for each of those rows, a bit for each token, lowest first
    problems: dict[str, str]  # by request id
    matchers: list["_Matcher"]  # one for each of those rows

    def allows(self, row: int, token_id: int) -> bool:
        return row not in self.rows or bool(self.bits[self.rows.index(row)][token_id // 8] >> token_id % 8 & 1)

    def apply(self, logits: torch.Tensor) -> None:
        """Sets the logit of each token that is not allowed to minus infinity."""
        if not self.rows:
            return
        device, vocab = logits.device, logits.shape[1]
        packed = np.frombuffer(bytearray().join(self.bits), np.uint8).reshape(len(self.rows), -1, 1)
        allowed = upload(packed, device) & upload(1 << np.arange(8, dtype=np.uint8), device)
        rows = upload(self.rows, device)
        masked = logits.index_select(0, rows).masked_fill_(allowed.flatten(1)[:, :vocab] == 0, -torch.inf)
        logits.index_copy_(0, rows, masked)


class Constraints:
    def __init__(self, checkpoint: Checkpoint, spec: ModelSpec) -> None:
        self._checkpoint, self._spec = checkpoint, spec
        self._threads = ThreadPoolExecutor(_MOST_THREADS, "grammar")
        self._matchers: dict[str, _Matcher] = {}
        self._unread: tuple[Masks, Callable[[], list[int]]] | None = None

    def __len__(self) -> int:
        return len(self._matchers)

    def warm_up(self) -> None:
        """Index the vocabulary now, because otherwise the first grammar would stall its step."""
        _ = self._tokenizer

    def decode(self, token_ids: list[int]) -> bytes:
        """The text of these tokens, as a grammar reads it."""
        if isinstance(self._tokenizer, str):
            return b"".join(map(self._vocabulary.token_bytes, token_ids))
        return self._tokenizer.decode_bytes(token_ids)

    def update(self, released: list[str], admitted: list[NewRequest]) -> None:
        for request_id in released:
            self._matchers.pop(request_id, None)
        for new in admitted:
            if new.sampling.grammar is not None:
                self._start(new.request_id, new.sampling.grammar, new.sampling.fallback_grammar, new.output_ids)

    def _start(self, request_id: str, grammar: str, fallback: str | None, token_ids: list[int]) -> "_Matcher":
        matcher = self._matchers[request_id] = _Matcher(self._tokenizer, grammar, fallback)
        matcher.advance(token_ids, self._threads)
        return matcher

    def masks(self, request_ids: list[str]) -> Masks:
        """A mask depends on the previous token, so on a GPU this waits for the previous step while this one runs."""
        self._catch_up()
        masks = Masks([], [], {}, [])
        matchers = {row: self._matchers[i] for row, i in enumerate(request_ids) if i in self._matchers}
        _wait_for(matchers.values())
        if loosened := {
            row: self._start(request_ids[row], matcher.fallback, None, matcher.token_ids)
            for row, matcher in matchers.items()
            if matcher.fallback and matcher.next_mask.exception()
        }:
            _wait_for(loosened.values())
        for row, matcher in (matchers | loosened).items():
            if problem := matcher.next_mask.exception():
                masks.problems[request_ids[row]] = f"The answer's format cannot be enforced: {problem}."
            else:
                masks.rows.append(row)
                masks.bits.append(matcher.next_mask.result())
                masks.matchers.append(matcher)
        return masks

    def expect(self, masks: Masks, read_tokens: Callable[[], list[int]], at_hand: bool) -> None:
        """Note how to read the tokens sampled under `masks`. Unless `at_hand`, they are read at the next `masks`."""
        self._unread = (masks, read_tokens) if masks.rows else None
        if at_hand:
            self._catch_up()

    def _catch_up(self) -> None:
        if self._unread:
            (masks, read_tokens), self._unread = self._unread, None
            tokens = read_tokens()
            for row, matcher in zip(masks.rows, masks.matchers, strict=True):
                if tokens[row] != NOT_FINITE and tokens[row] not in self._spec.eos_token_ids:
                    matcher.advance([tokens[row]], self._threads)

    @cached_property
    def _vocabulary(self) -> Vocabulary:
        return Vocabulary.load(self._checkpoint.metadata_folder())

    @cached_property
    def _tokenizer(self) -> "LLTokenizer | str":
        """Returns the tokenizer, or the reason why there is none. Requests without a grammar work either way."""
        try:
            from llguidance import LLTokenizer, TokenizerWrapper

            size, eos = self._spec.text.vocab_size, sorted(self._spec.eos_token_ids)
            return LLTokenizer(TokenizerWrapper(_Tokens(self._vocabulary, size, eos[0])), eos_token=eos)
        except Exception as error:
            return f"llguidance cannot be set up for this model ({error})"


def _wait_for(matchers: Collection["_Matcher"]) -> None:
    late = wait([matcher.next_mask for matcher in matchers], _PATIENCE_SECONDS).not_done
    for matcher in matchers:
        if matcher.next_mask in late:  # a thread cannot be stopped, but no later step need wait for it
            matcher.next_mask = Future()
            matcher.next_mask.set_exception(RequestError(_TOO_COSTLY))


class _Matcher:
    """One request's state in its grammar. llguidance releases the GIL while it works."""

    next_mask: Future[bytes]

    def __init__(self, tokenizer: "LLTokenizer | str", grammar: str, fallback: str | None) -> None:
        self._tokenizer, self._grammar, self.fallback = tokenizer, grammar, fallback
        self.token_ids: list[int] = []  # of the answer so far
        self._state: LLMatcher | None = None
        self._seconds_left = _CPU_SECONDS

    def advance(self, token_ids: list[int], threads: ThreadPoolExecutor) -> None:
        self.token_ids += token_ids
        self.next_mask = threads.submit(self.mask_after, token_ids)

    def mask_after(self, token_ids: list[int]) -> bytes:
        started = time.thread_time()
        self._state = self._state or self._compile()
        self._state.consume_tokens(token_ids)
        mask = self._state.compute_bitmask()
        if self._state.is_error():
            raise RequestError(self._state.get_error().partition("\n")[0][:300])
        earned = _CPU_SECONDS_PER_TOKEN * len(token_ids)
        self._seconds_left = min(_CPU_SECONDS, self._seconds_left + earned - (time.thread_time() - started))
        if self._seconds_left < 0:
            raise RequestError(_TOO_COSTLY)
        return mask

    def _compile(self) -> "LLMatcher":
        if isinstance(self._tokenizer, str):
            raise RequestError(self._tokenizer)
        from llguidance import LLMatcher, LLParserLimits

        return LLMatcher(self._tokenizer, self._grammar, log_level=0, limits=LLParserLimits(verbose_errors=False))


class _Tokens:
    """The tokenizer interface that llguidance's `TokenizerWrapper` expects."""

    bos_token_id = None

    def __init__(self, vocabulary: Vocabulary, vocab_size: int, eos_token_id: int) -> None:
        self.tokens = list(map(vocabulary.token_bytes, range(vocab_size)))
        self.special_token_ids = list(filter(vocabulary.is_special, range(vocab_size)))
        self.eos_token_id = eos_token_id
        self._id_of_byte = {token[0]: i for i, token in enumerate(self.tokens) if len(token) == 1}

    def __call__(self, text: bytes) -> Sequence[int]:
        """One token per byte is enough, since our grammars never force a particular tokenization."""
        return [self._id_of_byte[byte] for byte in text]
