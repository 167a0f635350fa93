"""A chat completion in OpenAI's format, whole or as server-sent events."""

import json
import time
from collections.abc import AsyncIterator
from importlib.metadata import version
from typing import NamedTuple

from deployments.api.body import Json, event
from deployments.api.openai.usage import UsageCounter
from deployments.api.streaming import Batch
from deployments.ingress.prepare import Prepared
from engine.output.reasoning import ReasoningReader
from engine.output.tool_calls import CallReader
from engine.tokenizer import Tokenizer
from engine.types import Output

FINGERPRINT = f"qwen2vl-serve-{version('qwen2vl-serve')}"


class Expected(NamedTuple):
    calls: bool  # whether the answer may call tools
    fixed_form: bool  # whether it is of use only if its grammar ends it
    reasoning: bool = True  # whether the reply shows it
    token_ids: bool = False  # whether log-probabilities name tokens by their ids


class _Choice:
    """Turns one answer's text into reasoning, content and calls."""

    def __init__(self, expected: Expected, eos_token_ids: frozenset[int], thinking: bool) -> None:
        self._reasoning = ReasoningReader() if thinking else None
        self._expected, self._eos_token_ids = expected, eos_token_ids
        self._reader = CallReader() if expected.calls else None

    def delta(self, text: str, last: bool) -> Json:
        reasoning, text = self._reasoning.push(text, last) if self._reasoning else ("", text)
        content, calls = self._reader.push(text, last) if self._reader else (text, [])
        delta: Json = {"content": content}
        if reasoning and self._expected.reasoning:
            delta["reasoning"] = delta["reasoning_content"] = reasoning  # vLLM's name, and DeepSeek's
        return delta | {"tool_calls": calls} if calls else delta

    def message(self, text: str) -> Json:
        message = {"role": "assistant"} | self.delta(text, last=True)
        if self._reader and (calls := self._reader.calls):
            return message | {"content": message["content"] or None, "tool_calls": [call.body() for call in calls]}
        return message

    def finish_reason(self, output: Output) -> str | None:
        """A stop string that leaves JSON or a call unfinished counts as `length`, so that `stop` means valid."""
        if output.finish_reason != "stop":
            return output.finish_reason
        if self._reader and self._reader.inside_call:
            return "length"
        if self._reader and self._reader.calls:
            return "tool_calls"
        return "length" if self._expected.fixed_form and output.token_id not in self._eos_token_ids else "stop"


class ChatResponse:
    def __init__(
        self, request_id: str, prepared: Prepared, n: int, expected: Expected, model_name: str, tokenizer: Tokenizer
    ) -> None:
        sampling, self._prepared, self._by_id = prepared.sampling, prepared, expected.token_ids
        self._head = {
            "id": f"chatcmpl-{request_id}",
            "created": int(time.time()),
            "model": model_name,
            "system_fingerprint": FINGERPRINT,
        }
        self._choices = [_Choice(expected, sampling.stop_token_ids, prepared.thinking) for _ in range(n)]
        self._usage = UsageCounter(prepared.prompt_tokens, n)
        self._wants_logprobs = sampling.top_logprobs is not None
        self._tokenizer = tokenizer

    @property
    def _media(self) -> Json:
        return {"media": self._prepared.media} if self._prepared.media else {}

    def whole(self, answers: list[list[Output]]) -> Json:
        choices = [
            {
                "index": index,
                "message": choice.message("".join(output.text for output in outputs)),
                "logprobs": self._logprobs(outputs),
                "finish_reason": choice.finish_reason(outputs[-1]),
            }
            for index, (choice, outputs) in enumerate(zip(self._choices, answers, strict=True))
        ]
        for index, outputs in enumerate(answers):
            self._usage.add(index, outputs)
        usage = self._usage.total()
        return self._head | {"object": "chat.completion", "choices": choices, "usage": usage} | self._media

    async def events(self, batches: AsyncIterator[Batch], include_usage: bool) -> AsyncIterator[str]:
        """Every choice has a string as its `delta.content`, because clients concatenate it unchecked."""
        head = self._head | {"object": "chat.completion.chunk"} | ({"usage": None} if include_usage else {})

        opened: set[int] = set()

        def opening(index: int) -> str:
            """It waits for the first token, since benchmark tools time the first chunk that has a choice."""
            media = {} if opened else self._media
            opened.add(index)  # the role comes once: OpenAI's client would concatenate it too
            delta = {"role": "assistant", "content": ""}
            choice = {"index": index, "delta": delta, "logprobs": None, "finish_reason": None}
            return event(head | {"choices": [choice]} | media)

        def around_content(index: int) -> tuple[str, str]:
            choice = {"index": index, "delta": {"content": ""}, "logprobs": None, "finish_reason": None}
            before, _, after = event(head | {"choices": [choice]}).rpartition('""')
            return before, after

        frames = list(map(around_content, range(len(self._choices))))

        def chunk(index: int, output: Output) -> str:
            delta = self._choices[index].delta(output.text, last=bool(output.finish_reason))
            reason = self._choices[index].finish_reason(output)
            if not (any(delta.values()) or reason or self._wants_logprobs):
                return ""
            if not (reason or self._wants_logprobs or len(delta) > 1):  # most chunks, so only the text is encoded
                return json.dumps(delta["content"]).join(frames[index])
            choice = {"index": index, "delta": delta, "logprobs": self._logprobs([output]), "finish_reason": reason}
            return event(head | {"choices": [choice]})

        async for index, outputs in batches:
            self._usage.add(index, outputs)
            first = opening(index) if outputs and index not in opened else ""
            yield first + "".join(chunk(index, output) for output in outputs)  # one write for all of them
        usage = event(head | {"choices": [], "usage": self._usage.total()}) if include_usage else ""
        yield usage + "data: [DONE]\n\n"

    def _logprobs(self, outputs: list[Output]) -> Json | None:
        if not self._wants_logprobs:
            return None
        return {
            "content": [
                self._token(output.token_id, output.logprob)
                | {"top_logprobs": [self._token(*top) for top in output.top_logprobs]}
                for output in outputs
                if output.token_id is not None and output.logprob is not None
            ]
        }

    def _token(self, token_id: int, logprob: float) -> Json:
        data = self._tokenizer.token_bytes(token_id)
        name = f"token_id:{token_id}" if self._by_id else data.decode(errors="replace")
        # JSON has no infinity. -9999 is what OpenAI sends for a token that is out of the question.
        return {"token": name, "logprob": max(logprob, -9999.0), "bytes": list(data)}
