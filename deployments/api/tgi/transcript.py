"""One sequence's outputs, as TGI reports them."""

from statistics import fmean

from deployments.api.http.shapes import finite
from deployments.api.tgi.replies import Ending, SequenceDetails, TgiFinishReason, Token
from engine.output.detokenizer import Detokenizer
from engine.tokenizer import Tokenizer
from engine.types import Output, Sampling


class Transcript:
    """Decodes the tokens afresh: the engine holds back and drops a stop string, which TGI shows as it comes."""

    def __init__(self, sampling: Sampling, tokenizer: Tokenizer) -> None:
        self._sampling, self._tokenizer, self._decoder = sampling, tokenizer, Detokenizer(tokenizer)
        self._before_stop = 0  # characters that the engine has released
        self._reason: TgiFinishReason = "length"
        self.text = ""
        self.tokens: list[Token] = []
        self.top_tokens: list[list[Token]] = []

    def add(self, output: Output) -> None:
        assert output.token_id is not None  # the exchange raises such an output as an error
        token = self._token(output.token_id, output.logprob)
        is_end = output.token_id in self._sampling.stop_token_ids
        new = "" if is_end else self._decoder.push(output.token_id)
        token["special"] &= not new  # clients take it to mean that the token is left out of the text
        self._before_stop += len(output.text)
        if output.finish_reason:
            new += self._decoder.flush()
        if output.finish_reason == "stop":
            self._reason = "eos_token" if is_end else "stop_sequence"
            new = self._up_to_the_stops_end(new)
        self.text += new
        if not token["special"]:
            token["text"] = new
        self.tokens.append(token)
        if output.top_logprobs:
            self.top_tokens.append([self._token(*top) for top in output.top_logprobs])

    def mean_logprob(self) -> float:
        return fmean(token["logprob"] or 0.0 for token in self.tokens)

    def ending(self) -> Ending:
        seed = self._sampling.seed % 2**64 if self._sampling.temperature else None
        return {"finish_reason": self._reason, "generated_tokens": len(self.tokens), "seed": seed}

    def details(self) -> SequenceDetails:
        details: SequenceDetails = {**self.ending(), "prefill": [], "tokens": self.tokens}
        if self.top_tokens:
            details["top_tokens"] = self.top_tokens
        return details

    def _up_to_the_stops_end(self, new: str) -> str:
        """A stop string may end inside a token, and clients look for it at the very end of the text."""
        rest = (self.text + new)[self._before_stop :]
        length = min((len(stop) for stop in self._sampling.stop if rest.startswith(stop)), default=len(rest))
        return new[: self._before_stop + length - len(self.text)]

    def _token(self, token_id: int, logprob: float | None) -> Token:
        return {
            "id": token_id,
            "text": self._tokenizer.token_bytes(token_id).decode(errors="replace"),
            "logprob": None if logprob is None else finite(logprob),
            "special": self._tokenizer.is_special(token_id) or token_id in self._sampling.stop_token_ids,
        }
