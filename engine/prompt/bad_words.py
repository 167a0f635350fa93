"""From a caller's `bad_words` to the runs of tokens that an answer may not hold."""

from collections.abc import Sequence

from engine.errors import RequestError
from engine.tokenizer import Tokenizer
from engine.types import Sampling

_MOST_CHARACTERS, _MOST_TOKENS = 256, 32  # of one word


def bad_word_ids(words: Sequence[str], tokenizer: Tokenizer, vocab_size: int) -> tuple[tuple[int, ...], ...]:
    """Each word as it is tokenized at the start of a text, and after a space."""
    runs: list[tuple[int, ...]] = []
    for index, given in enumerate(words):
        where, word = f"bad_words[{index}]", given.lstrip()
        if not 0 < len(word) <= _MOST_CHARACTERS:
            raise RequestError(f"{where} must have from 1 to {_MOST_CHARACTERS} characters after any spaces.", where)
        try:
            word.encode()
        except UnicodeEncodeError:
            raise RequestError(f"{where} holds half of a surrogate pair, which is not text.", where) from None
        runs += [tuple(tokenizer.encode(text)) for text in (word, f" {word}")]
        if (length := len(runs[-2])) > _MOST_TOKENS:
            raise RequestError(f"{where} has {length} tokens; the limit is {_MOST_TOKENS}.", where)
    return tuple(run for run in dict.fromkeys(runs) if run and max(run) < vocab_size)


def require_a_first_token(params: Sampling) -> None:
    """A dead end later in the answer, or under a grammar, is found only when the sampler reaches it."""
    banned = {word[0] for word in params.bad_words if len(word) == 1}
    if params.min_tokens:
        banned |= params.stop_token_ids | params.eos_token_ids
    if params.allowed_token_ids and banned.issuperset(params.allowed_token_ids):
        name = "allowed_token_ids"
        raise RequestError(f"No token is left to choose: bad_words or min_tokens rule out all of {name}.", name)
