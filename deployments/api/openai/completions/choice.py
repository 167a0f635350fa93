"""One sequence's outputs, as a completion's choice."""

from collections.abc import Sequence

from deployments.api.http.body import Json
from deployments.api.http.shapes import finite
from deployments.api.openai.completions.replies import CompletionLogprobs
from deployments.api.openai.completions.request import CompletionRequest
from deployments.api.openai.envelope import stop_reason
from engine.output.detokenizer import Detokenizer
from engine.output.events import Finish
from engine.output.readouts import PromptLogprob
from engine.tokenizer import Tokenizer
from engine.types import Output, Request


class ChoiceWriter:
    def __init__(
        self, index: int, echoed: str, request: Request, tokenizer: Tokenizer, body: CompletionRequest
    ) -> None:
        self._body, self._begun = body, False
        self._index, self._echoed, self._request, self._tokenizer = index, echoed, request, tokenizer
        # The offsets come from decoding afresh, because the engine holds text back while it looks for stop strings.
        self._decoder = Detokenizer(tokenizer, skip_special_tokens=request.sampling.skip_special_tokens)
        self._offset = 0

    def write(self, outputs: list[Output], finish: Finish | None, of_prompt: Sequence[PromptLogprob] = ()) -> Json:
        """The part of the choice that these outputs add."""
        text, self._echoed = self._echoed + "".join(output.text for output in outputs), ""
        logprobs = None if self._body.logprobs is None else self._logprobs(outputs, of_prompt)
        choice: Json = {"index": self._index, "text": text, "logprobs": logprobs, "finish_reason": None}
        if finish:
            choice |= {"finish_reason": finish.reason} | stop_reason(finish)
        if self._body.return_token_ids:
            choice["token_ids"] = [output.token_id for output in outputs]
            if not self._begun:
                choice["prompt_token_ids"] = self._request.token_ids.tolist()
        self._begun = True
        return choice

    def _logprobs(self, outputs: list[Output], of_prompt: Sequence[PromptLogprob]) -> CompletionLogprobs:
        columns: CompletionLogprobs = {"tokens": [], "token_logprobs": [], "top_logprobs": [], "text_offset": []}

        def add(token_id: int, logprob: float | None, likeliest: Sequence[tuple[int, float]]) -> int:
            """Returns the length of the token's text."""
            top: dict[str, float] = {}
            for other_id, other in [] if logprob is None else [*likeliest, (token_id, logprob)]:
                top.setdefault(self._name(other_id), finite(other))
            columns["tokens"].append(self._name(token_id))
            columns["token_logprobs"].append(None if logprob is None else finite(logprob))
            columns["top_logprobs"].append(top or None)
            columns["text_offset"].append(self._offset)
            return len(decoder.push(token_id))

        if self._body.echoes_logprobs:
            decoder = Detokenizer(self._tokenizer, skip_special_tokens=False)
            self._offset = add(int(self._request.token_ids[0]), None, ())  # nothing predicts the first token
            for each in of_prompt:
                self._offset += add(each.token_id, each.logprob, each.top_logprobs[: self._body.logprobs])
        decoder = self._decoder
        for output in outputs:
            assert output.token_id is not None
            self._offset += add(output.token_id, output.logprob, output.top_logprobs)
        return columns

    def _name(self, token_id: int) -> str:
        """Names are keys, so parts of characters must differ from each other. They are spelt as OpenAI does."""
        if self._body.return_tokens_as_token_ids:
            return f"token_id:{token_id}"
        data = self._tokenizer.token_bytes(token_id)
        try:
            return data.decode()
        except UnicodeDecodeError:
            return "bytes:" + "".join(f"\\x{byte:02x}" for byte in data)
