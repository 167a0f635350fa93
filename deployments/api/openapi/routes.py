"""`GET /openapi.json` and `/docs`. They need no key, which a browser could not send."""

import json
from functools import cache

from fastapi import FastAPI, Response
from fastapi.responses import HTMLResponse

from deployments.api.openapi.page import render_page
from deployments.api.openapi.spec import build_spec

_HEADERS = {"Content-Security-Policy": "default-src 'none'; style-src 'unsafe-inline'"}


def add_openapi_routes(app: FastAPI, has_key: bool) -> None:
    @cache  # on first use and in a thread, since it takes a while
    def documents() -> tuple[str, str]:
        spec = build_spec(has_key)
        return json.dumps(spec), render_page(spec)

    @app.get("/openapi.json", include_in_schema=False)
    def spec() -> Response:
        return Response(documents()[0], media_type="application/json")

    @app.get("/docs", include_in_schema=False)
    def page() -> Response:
        return HTMLResponse(documents()[1], headers=_HEADERS)
