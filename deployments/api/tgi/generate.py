"""`POST /generate`, `/generate_stream` and `/`."""

import asyncio
import json
from collections.abc import AsyncIterator
from dataclasses import dataclass, replace

import fastapi

from deployments.api.body import event
from deployments.api.raw_prompt import raw_prompts
from deployments.api.streaming import Batch
from deployments.api.tgi.answer import Answer
from deployments.api.tgi.errors import error_event
from deployments.api.tgi.replies import GenerateResponse, StreamResponse
from deployments.api.tgi.request import GenerateRequest
from deployments.api.timing_headers import closing_headers, opening_headers
from deployments.ingress.prepare import Prepared
from deployments.ingress.service import Exchange, choices
from engine.errors import RequestError
from engine.prompt.grammar.formats import compile_constraint
from engine.tokenizer import Tokenizer
from engine.types import Output

# TGI checks only so much of max_new_tokens against the context, and past that writes until the context is full.
_PROMISED_TOKENS = 1024


async def answer_generate(
    exchange: Exchange, body: GenerateRequest, stream: bool, in_a_list: bool = False
) -> fastapi.Response:
    service, parameters, characters = exchange.service, body.parameters, len(body.inputs)
    if parameters.best_of > (most := service.settings.max_best_of):
        raise RequestError(f"best_of is {parameters.best_of}; the limit is {most} (--max-best-of).", "best_of")
    if parameters.best_of > 1 and stream:
        raise RequestError("best_of above 1 cannot be streamed.", "best_of")
    prepared = await _prepare(exchange, body, logprobs=stream or parameters.details or parameters.best_of > 1)
    prefix = body.inputs if parameters.return_full_text else ""
    body.inputs = ""  # it may hold megabytes of base64, and the request may wait long
    reply = _Reply(service.tokenizer, prepared, prefix, parameters.details)
    if stream:
        return await exchange.stream([prepared], 1, reply.events, error_event, opening_headers(exchange, characters))
    answers = await exchange.whole([prepared], parameters.best_of)

    def respond() -> fastapi.Response:
        whole, generated_tokens = reply.whole(answers)
        headers = closing_headers(exchange, characters, generated_tokens)
        return fastapi.Response(json.dumps([whole] if in_a_list else whole), 200, headers, "application/json")

    return await asyncio.to_thread(respond)


async def _prepare(exchange: Exchange, body: GenerateRequest, logprobs: bool) -> Prepared:
    service, parameters, wanted = exchange.service, body.parameters, body.parameters.max_new_tokens
    [prompt] = raw_prompts({"inputs": body.inputs}, service.settings.max_images, parameters.truncate)
    grammar = parameters.grammar
    options = replace(
        parameters.options(logprobs),
        max_tokens=wanted and min(wanted, _PROMISED_TOKENS),
        grammar=await service.compiling(compile_constraint, grammar.constraint()) if grammar else None,
    )
    try:
        prepared = await exchange.prepare(prompt, options)
    except RequestError as error:
        raise type(error)(str(error).replace("max_tokens", "max_new_tokens"), error.param) from None
    if wanted and wanted > _PROMISED_TOKENS:
        room = (await service.model.limits()).max_total_tokens - prepared.prompt_tokens
        prepared.sampling = replace(prepared.sampling, max_tokens=min(wanted, room), clip_max_tokens=True)
        exchange.record.max_tokens = prepared.sampling.max_tokens
    return prepared


@dataclass(frozen=True)
class _Reply:
    tokenizer: Tokenizer
    prepared: Prepared
    prefix: str
    with_details: bool

    def whole(self, all_outputs: list[list[Output]]) -> tuple[GenerateResponse, int]:
        """Also the number of tokens in the answer that it chose."""
        answers = [Answer(rules, self.tokenizer) for rules in choices(self.prepared.sampling, len(all_outputs))]
        for answer, outputs in zip(answers, all_outputs, strict=True):
            for output in outputs:
                answer.add(output)
        best, *others = sorted(answers, key=Answer.mean_logprob, reverse=True)
        response: GenerateResponse = {"generated_text": self.prefix + best.text}
        if self.with_details:
            response["details"] = {**best.details()}
            if others:
                response["details"]["best_of_sequences"] = [
                    {"generated_text": self.prefix + other.text, **other.details()} for other in others
                ]
        if self.prepared.media:
            response["media"] = self.prepared.media
        return response, len(best.tokens)

    async def events(self, batches: AsyncIterator[Batch]) -> AsyncIterator[str]:
        answer = Answer(self.prepared.sampling, self.tokenizer)
        async for _, outputs in batches:
            yield "".join(event({**self._step(answer, output)}) for output in outputs)

    def _step(self, answer: Answer, output: Output) -> StreamResponse:
        answer.add(output)
        index = len(answer.tokens)
        step: StreamResponse = {"index": index, "token": answer.tokens[-1], "generated_text": None, "details": None}
        if output.top_logprobs:
            step["top_tokens"] = answer.top_tokens.pop()
        if index == 1 and self.prepared.media:
            step["media"] = self.prepared.media
        if output.finish_reason:
            step["generated_text"] = self.prefix + answer.text
            if self.with_details:
                step["details"] = {**answer.ending(), "input_length": self.prepared.prompt_tokens}
        return step
