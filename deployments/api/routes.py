"""The HTTP routes."""

import time
from collections.abc import Awaitable, Callable

import fastapi
from fastapi.middleware.cors import CORSMiddleware
from fastapi.routing import APIRoute

from deployments.api.body import Json
from deployments.api.errors import ApiError, install_error_handlers
from deployments.api.openai.chat.request import ChatRequest
from deployments.api.openai.chat.route import answer_chat
from deployments.api.openai.completions.request import CompletionRequest
from deployments.api.openai.completions.route import answer_completion
from deployments.api.openapi.routes import add_openapi_routes
from deployments.api.playground.routes import add_playground
from deployments.api.tgi.routes import DIALECTS, add_tgi_routes
from deployments.ingress.service import Service


def create_api(service: Service, scrape: Callable[[], Awaitable[bytes | None]]) -> fastapi.FastAPI:
    app, settings = fastapi.FastAPI(title="qwen2vl-serve", openapi_url=None), service.settings
    install_error_handlers(app, DIALECTS)
    if origins := settings.cors_allow_origin:
        app.add_middleware(
            CORSMiddleware, allow_origins=origins, allow_methods=["*"], allow_headers=["*"], expose_headers=["*"]
        )
    started = int(time.time())

    @app.get("/health")
    async def health() -> dict[str, str]:
        await service.probe()
        return {"status": "ok"}

    @app.get("/metrics")
    async def metrics() -> fastapi.Response:
        if (text := await scrape()) is None:
            raise ApiError(503, "The Metrics deployment is not answering. It may be restarting.")
        return fastapi.Response(text, media_type="text/plain; version=0.0.4")

    @app.get("/v1/models")
    async def models(http: fastapi.Request) -> Json:
        return {"object": "list", "data": list((await cards(http)).values())}

    @app.get("/v1/models/{name:path}", include_in_schema=False)
    async def model(http: fastapi.Request, name: str) -> Json:
        found = await cards(http)
        return found.get(name) or found[settings.model_names[0]]

    async def cards(http: fastapi.Request) -> dict[str, Json]:
        service.authorize(http)
        limits = await service.probe()  # clients poll this route to learn that the server is up
        card = {"object": "model", "created": started, "owned_by": "qwen2vl-serve"}
        length = limits.max_total_tokens if limits else settings.max_total_tokens
        names = settings.model_names + service.spec.adapters
        return {name: card | {"id": name, "max_model_len": length} for name in names}

    @app.post("/v1/chat/completions")
    async def chat_completions(http: fastapi.Request) -> fastapi.Response:
        async with service.accept(http) as exchange:
            return await answer_chat(exchange, await exchange.body(ChatRequest))

    @app.post("/v1/completions")
    async def completions(http: fastapi.Request) -> fastapi.Response:
        async with service.accept(http) as exchange:
            return await answer_completion(exchange, await exchange.body(CompletionRequest))

    add_tgi_routes(app, service)
    add_openapi_routes(app, has_key=bool(settings.api_key))
    add_playground(app)
    for route in app.routes:
        if isinstance(route, APIRoute) and route.methods == {"GET"}:
            route.methods = {"GET", "HEAD"}  # as HTTP requires, and as probes and link checkers expect
    return app
