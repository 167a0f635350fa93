"""One sequence's outputs, as a completion's choice."""

from deployments.api.http.body import Json
from deployments.api.http.shapes import finite
from deployments.api.openai.completions.replies import CompletionLogprobs
from engine.output.detokenizer import Detokenizer
from engine.output.events import Finish
from engine.tokenizer import Tokenizer
from engine.types import Output, Sampling


class ChoiceWriter:
    def __init__(self, index: int, echoed: str, sampling: Sampling, tokenizer: Tokenizer, by_id: bool) -> None:
        self._by_id = by_id
        self._index, self._echoed, self._sampling, self._tokenizer = index, echoed, sampling, tokenizer
        # The offsets come from decoding afresh, because the engine holds text back while it looks for stop strings.
        self._decoder = Detokenizer(tokenizer, skip_special_tokens=sampling.skip_special_tokens)
        self._offset = 0

    def write(self, outputs: list[Output], finish: Finish | None) -> Json:
        """The part of the choice that these outputs add."""
        text, self._echoed = self._echoed + "".join(output.text for output in outputs), ""
        logprobs = self._logprobs(outputs) if self._sampling.top_logprobs is not None else None
        return {"index": self._index, "text": text, "logprobs": logprobs, "finish_reason": finish and finish.reason}

    def _logprobs(self, outputs: list[Output]) -> CompletionLogprobs:
        columns: CompletionLogprobs = {"tokens": [], "token_logprobs": [], "top_logprobs": [], "text_offset": []}
        for output in outputs:
            assert output.token_id is not None
            assert output.logprob is not None
            top: dict[str, float] = {}
            for token_id, logprob in [*output.top_logprobs, (output.token_id, output.logprob)]:
                top.setdefault(self._name(token_id), finite(logprob))
            columns["tokens"].append(self._name(output.token_id))
            columns["token_logprobs"].append(finite(output.logprob))
            columns["top_logprobs"].append(top)
            columns["text_offset"].append(self._offset)
            self._offset += len(self._decoder.push(output.token_id))
        return columns

    def _name(self, token_id: int) -> str:
        """Names are keys, so parts of characters must differ from each other. They are spelt as OpenAI does."""
        if self._by_id:
            return f"token_id:{token_id}"
        data = self._tokenizer.token_bytes(token_id)
        try:
            return data.decode()
        except UnicodeDecodeError:
            return "bytes:" + "".join(f"\\x{byte:02x}" for byte in data)
