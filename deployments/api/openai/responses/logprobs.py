"""Log-probabilities, which this format gives only for the tokens of a message's text."""

from deployments.api.http.body import Json
from deployments.api.http.shapes import finite
from engine.tags import THINKING_ENDS
from engine.tokenizer import Tokenizer
from engine.types import Output, Request

_THINKING_ENDS = THINKING_ENDS.encode()


class TextLogprobs:
    """Holds each token until some text follows, since a token may be half of a character or the start of a call."""

    def __init__(self, request: Request, tokenizer: Tokenizer, by_id: bool) -> None:
        self._tokenizer, self._by_id, self._end_tokens = tokenizer, by_id, request.sampling.stop_token_ids
        self._before_answer = b"" if request.output_shape.reasoning else None  # the end of what came so far
        self._held: list[tuple[int, float, Output]] = []

    def add(self, output: Output) -> None:
        token_id = output.token_id
        if token_id is None or output.logprob is None or token_id in self._end_tokens:
            return
        if self._before_answer is not None:
            written = self._before_answer + self._tokenizer.token_bytes(token_id)
            _, tag, after = written.partition(_THINKING_ENDS)
            if not after.strip(b"\n"):
                self._before_answer = tag or written[-len(_THINKING_ENDS) :]
                return
            self._before_answer = None
        self._held.append((token_id, output.logprob, output))

    def take(self) -> list[Json]:
        held, self._held = self._held, []
        return [
            self._token(token_id, logprob) | {"top_logprobs": [self._token(*top) for top in output.top_logprobs]}
            for token_id, logprob, output in held
        ]

    def _token(self, token_id: int, logprob: float) -> Json:
        data = self._tokenizer.token_bytes(token_id)
        name = f"token_id:{token_id}" if self._by_id else data.decode(errors="replace")
        return {"token": name, "logprob": finite(logprob), "bytes": list(data)}


def without_bytes(entry: Json) -> Json:
    """A token as a stream's events give it."""
    top = [{"token": each["token"], "logprob": each["logprob"]} for each in entry["top_logprobs"]]
    return {"token": entry["token"], "logprob": entry["logprob"], "top_logprobs": top}
