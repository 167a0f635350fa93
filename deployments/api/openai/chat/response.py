"""From an exchange's answers or events to a chat completion."""

import json
from collections.abc import AsyncIterator

from deployments.api.http.body import Json
from deployments.api.http.boxes import BoxLister
from deployments.api.http.shapes import finite
from deployments.api.http.streaming import sse
from deployments.api.openai.chat.request import ChatRequest
from deployments.api.openai.envelope import stop_reason, stream_ending, total_usage
from deployments.api.openai.prompt_logprobs import encode_prompt_logprobs
from deployments.ingress.exchange import Events
from deployments.ingress.prepare import Prepared
from engine.output.events import Answer, Event, Finish, Reasoning, Text, ToolCallArguments, ToolCallStart, Usage
from engine.output.readouts import prompt_logprobs
from engine.tokenizer import Tokenizer
from engine.types import Output, ToolCall


class ChatResponse:
    def __init__(
        self, body: ChatRequest, head: Json, prepared: Prepared, tokenizer: Tokenizer, boxes: BoxLister
    ) -> None:
        self._body, self._head, self._prepared, self._tokenizer = body, head, prepared, tokenizer
        self._boxes = boxes
        self._usage: dict[int, Usage] = {}

    def whole(self, answers: list[Answer]) -> Json:
        choices = []
        for index, answer in enumerate(answers):
            message: Json = {"role": "assistant", "content": answer.text} | self._reasoning(answer.reasoning)
            if answer.tool_calls:
                message |= {"content": answer.text or None, "tool_calls": list(map(_call, answer.tool_calls))}
            choice = {"index": index, "message": message, "finish_reason": answer.finish.reason}
            choices.append(
                choice | stop_reason(answer.finish) | self._of_tokens(answer.outputs) | self._boxes.of(answer)
            )
        usage = total_usage([answer.finish.usage for answer in answers], self._body.n)
        reply = self._head | {"object": "chat.completion", "choices": choices, "usage": usage} | self._of_prompt()
        if self._body.prompt_logprobs is not None:
            found = prompt_logprobs(self._prepared.request, answers[0].outputs[-1])
            reply["prompt_logprobs"] = encode_prompt_logprobs(found, self._tokenizer)
        return reply

    async def chunks(self, batches: AsyncIterator[Events]) -> AsyncIterator[str]:
        with_usage = self._body.stream_options.include_usage
        head = self._head | {"object": "chat.completion.chunk"} | ({"usage": None} if with_usage else {})
        frames: dict[int, list[str]] = {}  # by choice, a chunk's text before and after its content

        def chunk(choice: Json) -> str:
            delta = choice["delta"]
            if len(delta) > 1 or choice["logprobs"] or choice["finish_reason"] or "token_ids" in choice:
                return sse(head | {"choices": [choice]})
            # Most chunks have only text, so only that is encoded.
            return delta["content"] and json.dumps(delta["content"]).join(frames[choice["index"]])

        async for index, events in self._boxes.watching(batches):
            opening = ""
            # The role comes once, since clients concatenate it. It waits for the first token, since benchmark tools
            # time the first chunk that has a choice.
            if events and index not in frames:
                role = _choice(index) | {"delta": {"role": "assistant", "content": ""}}
                opening = sse(head | {"choices": [role]} | ({} if frames else self._of_prompt()))
                frames[index] = sse(head | {"choices": [_choice(index)]}).rsplit('""', 1)
            yield opening + "".join(map(chunk, self._choices(index, events)))  # one write for all of them
        yield stream_ending(head, self._usage if with_usage else None, self._body.n)

    def _choices(self, index: int, events: list[Event]) -> list[Json]:
        """One for each token."""
        choices: list[Json] = []
        for event in events:
            if isinstance(event, Output):
                choices.append(_choice(index) | self._of_tokens([event]))
                continue
            delta = choices[-1]["delta"]
            match event:
                case Text(text):
                    delta["content"] += text
                case Reasoning(text):
                    delta |= self._reasoning(text)
                case ToolCallStart(position, call_id, name):
                    delta.setdefault("tool_calls", []).append({"index": position} | _call(ToolCall(name, "", call_id)))
                case ToolCallArguments(position, text):
                    delta.setdefault("tool_calls", []).append({"index": position, "function": {"arguments": text}})
                case Finish(reason, usage):
                    choices[-1] |= {"finish_reason": reason} | stop_reason(event) | self._boxes.streamed(index)
                    self._usage[index] = usage
        return choices

    def _of_prompt(self) -> Json:
        ids = {"prompt_token_ids": self._prepared.request.token_ids.tolist()} if self._body.return_token_ids else {}
        return ids | ({"media": self._prepared.media} if self._prepared.media else {})

    def _of_tokens(self, outputs: list[Output]) -> Json:
        fields: Json = {"logprobs": self._logprobs(outputs)}
        if self._body.return_token_ids:
            fields["token_ids"] = [output.token_id for output in outputs]
        return fields

    def _reasoning(self, text: str) -> Json:
        """vLLM's clients read the first name, and DeepSeek's the second."""
        return {"reasoning": text, "reasoning_content": text} if text and self._body.include_reasoning else {}

    def _logprobs(self, outputs: list[Output]) -> Json | None:
        if not self._body.logprobs:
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
        name = f"token_id:{token_id}" if self._body.return_tokens_as_token_ids else data.decode(errors="replace")
        return {"token": name, "logprob": finite(logprob), "bytes": list(data)}


def _choice(index: int) -> Json:
    """`content` is always a string, because clients concatenate it unchecked."""
    return {"index": index, "delta": {"content": ""}, "logprobs": None, "finish_reason": None}


def _call(call: ToolCall) -> Json:
    return {"id": call.id, "type": "function", "function": {"name": call.name, "arguments": call.arguments}}
