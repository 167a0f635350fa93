"""The routes that only TGI has."""

from typing import Any

import fastapi

from deployments.api.body import ApiObject
from deployments.api.openai.chat.request import ChatRequest
from deployments.api.openai.chat.route import answer_chat
from deployments.api.openai.completions.request import CompletionRequest
from deployments.api.openai.completions.route import answer_completion
from deployments.api.tgi.errors import DIALECTS as DIALECTS
from deployments.api.tgi.generate import answer_generate
from deployments.api.tgi.info import describe
from deployments.api.tgi.replies import Info
from deployments.api.tgi.request import CompatGenerateRequest, GenerateRequest, TokenizeRequest
from deployments.api.tgi.tokenize import answer_chat_tokenize, answer_tokenize
from deployments.ingress.service import Service
from engine.errors import RequestError

_INVOCATIONS: dict[str, type[ApiObject]] = {
    "inputs": CompatGenerateRequest,
    "messages": ChatRequest,
    "prompt": CompletionRequest,
}


def add_tgi_routes(app: fastapi.FastAPI, service: Service) -> None:
    @app.post("/")
    async def compat_generate(http: fastapi.Request) -> fastapi.Response:
        async with service.accept(http) as exchange:
            body = await exchange.body(CompatGenerateRequest)
            return await answer_generate(exchange, body, body.stream, in_a_list=True)

    @app.post("/generate")
    async def generate(http: fastapi.Request) -> fastapi.Response:
        async with service.accept(http) as exchange:
            return await answer_generate(exchange, await exchange.body(GenerateRequest), stream=False)

    @app.post("/generate_stream")
    async def generate_stream(http: fastapi.Request) -> fastapi.Response:
        async with service.accept(http) as exchange:
            return await answer_generate(exchange, await exchange.body(GenerateRequest), stream=True)

    @app.post("/invocations")
    async def invocations(http: fastapi.Request) -> fastapi.Response:
        async with service.accept(http) as exchange:
            body = await exchange.body(_kind_of_invocation)
            if isinstance(body, ChatRequest):
                return await answer_chat(exchange, body)
            if isinstance(body, CompletionRequest):
                return await answer_completion(exchange, body)
            assert isinstance(body, CompatGenerateRequest)
            return await answer_generate(exchange, body, body.stream, in_a_list=True)

    @app.post("/tokenize")
    async def tokenize(http: fastapi.Request) -> fastapi.Response:
        async with service.accept(http) as exchange:
            return await answer_tokenize(exchange, await exchange.body(TokenizeRequest))

    @app.post("/chat_tokenize")
    async def chat_tokenize(http: fastapi.Request) -> fastapi.Response:
        async with service.accept(http) as exchange:
            return await answer_chat_tokenize(exchange, await exchange.body(ChatRequest))

    @app.get("/info")
    async def info(http: fastapi.Request) -> Info:
        service.authorize(http)
        return await describe(service)

    @app.get("/ping")
    async def ping() -> dict[str, str]:
        await service.probe()
        return {"status": "ok"}


def _kind_of_invocation(data: Any) -> type[ApiObject]:
    for key, kind in _INVOCATIONS.items():
        if isinstance(data, dict) and data.get(key) is not None:
            return kind
    raise RequestError("The body must be an object with inputs, messages or prompt.")
