"""A chat completion in OpenAI's format, whole or as server-sent events."""

import time
from collections.abc import AsyncIterator

from deployments.api.service import Batch
from deployments.api.wire import Json, event
from engine.inputs.tokenizer import Tokenizer
from engine.types import Output, Request


class ChatResponse:
    def __init__(self, request: Request, model_name: str, tokenizer: Tokenizer) -> None:
        self._head = {"id": f"chatcmpl-{request.id}", "created": int(time.time()), "model": model_name}
        self._prompt_tokens = len(request.token_ids)
        self._wants_logprobs = request.sampling.top_logprobs is not None
        self._tokenizer = tokenizer

    def whole(self, outputs: list[Output]) -> Json:
        choice = {
            "index": 0,
            "message": {"role": "assistant", "content": "".join(output.text for output in outputs)},
            "logprobs": self._logprobs(outputs),
            "finish_reason": outputs[-1].finish_reason,
        }
        return self._head | {"object": "chat.completion", "choices": [choice], "usage": self._usage(len(outputs))}

    async def events(self, batches: AsyncIterator[Batch], include_usage: bool) -> AsyncIterator[str]:
        """Every choice has a string as its `delta.content`, because clients concatenate it unchecked."""
        head = self._head | {"object": "chat.completion.chunk"} | ({"usage": None} if include_usage else {})

        def chunk(delta: Json, outputs: list[Output]) -> str:
            reason = outputs[-1].finish_reason if outputs else None
            choice = {"index": 0, "delta": delta, "logprobs": self._logprobs(outputs), "finish_reason": reason}
            return event(head | {"choices": [choice]})

        yield chunk({"role": "assistant", "content": ""}, [])
        generated = 0
        async for _, outputs in batches:
            generated += len(outputs)
            shown = [o for o in outputs if o.text or o.finish_reason or self._wants_logprobs]
            yield "".join(chunk({"content": output.text}, [output]) for output in shown)  # one write for all of them
        usage = event(head | {"choices": [], "usage": self._usage(generated)}) if include_usage else ""
        yield usage + "data: [DONE]\n\n"

    def _usage(self, generated: int) -> Json:
        prompt = self._prompt_tokens
        return {"prompt_tokens": prompt, "completion_tokens": generated, "total_tokens": prompt + generated}

    def _logprobs(self, outputs: list[Output]) -> Json | None:
        if not self._wants_logprobs or not outputs:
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
        # JSON has no infinity. -9999 is what OpenAI sends for a token that is out of the question.
        return {"token": data.decode(errors="replace"), "logprob": max(logprob, -9999.0), "bytes": list(data)}
