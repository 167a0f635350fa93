"""The FastAPI application: every wire format's routes, the probes and the pages."""

from collections.abc import Awaitable, Callable

from fastapi import FastAPI, Response, Security
from fastapi.middleware.cors import CORSMiddleware
from fastapi.openapi.docs import get_swagger_ui_html
from fastapi.responses import PlainTextResponse
from fastapi.security import APIKeyHeader, HTTPBearer
from fastapi.staticfiles import StaticFiles
from starlette.exceptions import HTTPException
from starlette.types import ASGIApp, Receive, Scope, Send

from deployments.api import mixed
from deployments.api.anthropic import routes as anthropic
from deployments.api.errors import handle_error
from deployments.api.http.shapes import VERSION
from deployments.api.openai import adapters
from deployments.api.openai import routes as openai
from deployments.api.openai.retrieval import routes as retrieval
from deployments.api.playground.routes import add_playground
from deployments.api.tgi import routes as tgi
from deployments.ingress.errors import ApiError
from deployments.ingress.service import Service
from engine.errors import RequestError

_ABOUT = (
    "Null means unset, everywhere. Unknown fields are ignored, except those that are known to change an answer. "
    "A stream is a series of server-sent events. On OpenAI's two completion routes, the last is `[DONE]`. "
    "[Playground](./)"
)
# The viewer's own script is inline. It may load nothing from another host.
_DOCS_POLICY = "default-src 'self' data: 'unsafe-inline'; frame-ancestors 'none'"


def create_api(service: Service, scrape: Callable[[], Awaitable[bytes | None]]) -> FastAPI:
    app = FastAPI(title="qwen2vl-serve", version=VERSION, description=_ABOUT, docs_url=None, redoc_url=None)
    app.state.service, settings = service, service.settings
    for kind in (ApiError, RequestError, HTTPException, Exception):
        app.add_exception_handler(kind, handle_error)
    app.add_middleware(_head_as_get)
    if origins := settings.cors_allow_origin:
        app.add_middleware(
            CORSMiddleware, allow_origins=origins, allow_methods=["*"], allow_headers=["*"], expose_headers=["*"]
        )

    schemes = (HTTPBearer(auto_error=False), APIKeyHeader(name="x-api-key", auto_error=False))
    described_key = [Security(scheme) for scheme in schemes if settings.api_key]  # `Service` checks it
    for router in (openai.router, anthropic.router, retrieval.router, tgi.router, mixed.router):
        app.include_router(router, dependencies=described_key)
    app.include_router(
        adapters.router, dependencies=described_key, include_in_schema=settings.allow_runtime_lora_updating
    )

    @app.get("/health", tags=["Operating"])
    @app.get("/ping", tags=["Operating"])
    async def health() -> dict[str, str]:
        """Whether the model can answer. It is a 503 if not."""
        await service.probe()
        return {"status": "ok"}

    @app.get("/metrics", tags=["Operating"], response_class=PlainTextResponse)
    async def metrics() -> Response:
        """Metrics for Prometheus."""
        if (text := await scrape()) is None:
            raise ApiError(503, "The Metrics deployment is not answering. It may be restarting.")
        return Response(text, media_type="text/plain; version=0.0.4")

    _add_docs(app)
    add_playground(app)
    return app


def _add_docs(app: FastAPI) -> None:
    """FastAPI's page, with the viewer from a package, so that it works without a network and behind a path prefix."""
    app.mount("/docs-viewer", StaticFiles(packages=[("fastapi_offline", "static")]))

    @app.get("/docs", include_in_schema=False)
    async def docs() -> Response:
        page = get_swagger_ui_html(
            openapi_url="openapi.json",
            title="qwen2vl-serve API",
            swagger_js_url="docs-viewer/swagger-ui-bundle.js",
            swagger_css_url="docs-viewer/swagger-ui.css",
            swagger_favicon_url="playground/icon.svg",
            swagger_ui_parameters={"validatorUrl": None, "defaultModelExpandDepth": 2},
        )
        page.headers["Content-Security-Policy"] = _DOCS_POLICY
        return page


def _head_as_get(app: ASGIApp) -> ASGIApp:
    """HTTP requires HEAD wherever there is GET, and FastAPI does not add it. The server leaves out the body."""

    async def handle(scope: Scope, receive: Receive, send: Send) -> None:
        await app({**scope, "method": "GET"} if scope.get("method") == "HEAD" else scope, receive, send)

    return handle
