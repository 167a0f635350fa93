"""What we change in Serve's HTTP proxy. Serve calls `set_up` in each proxy, before the proxy starts to listen."""

from typing import Any

from starlette.middleware import Middleware
from starlette.types import ASGIApp, Message, Receive, Scope, Send
from uvicorn.config import HTTP_PROTOCOLS, Config
from uvicorn.protocols.http.h11_impl import H11Protocol

from deployments.api.errors import error_response
from deployments.api.tgi.errors import TGI_PATHS
from deployments.ingress.errors import ApiError, unavailable
from deployments.proxy.turnstile import Turnstile

_PROBES = ("/health", "/ping")
_OTHER_PATHS = ("/metrics", "/version", "/detokenize", "/pooling", "/score", "/rerank", "/v2/rerank")
# With no ingress, the proxy would hold a probe until one has started. An ingress gives up on the model sooner.
_PROBE_TIMEOUT = (b"x-request-timeout-seconds", b"5")
# A Kubernetes Service moves only new connections to a new cluster. A busy client would keep its old one until that
# cluster is deleted, so a reply on a connection of this age tells the client to open another.
CONNECTION_SECONDS = 60


class HttpProtocol(H11Protocol):
    def __init__(self, config: Config, **kwargs: Any) -> None:
        config.limit_connection_max_age = CONNECTION_SECONDS  # Serve has no option for it
        super().__init__(config, **kwargs)


def set_up() -> list[Middleware]:
    # The default parser, httptools, drops the body of a request that offers an upgrade to HTTP/2, as Java's client and
    # `curl --http2` do. Serve has no option for the parser, and leaves uvicorn to look up "auto".
    HTTP_PROTOCOLS["auto"] = f"{__name__}:HttpProtocol"
    return [Middleware(ProxyErrors), Middleware(Turnstile, applies=_is_ours)]


class ProxyErrors:
    """Gives the API's JSON where no ingress has answered, and Serve would send plain text or nothing."""

    def __init__(self, app: ASGIApp) -> None:
        self._app = app

    async def __call__(self, scope: Scope, receive: Receive, send: Send) -> None:
        if scope["type"] != "http" or not _is_ours(path := scope["path"]):
            return await self._app(scope, receive, send)
        if path in _PROBES:
            scope["headers"] = [_PROBE_TIMEOUT, *scope["headers"]]  # first, so that a client's own value wins
        answered, refusal = False, None

        async def send_unless_from_serve(message: Message) -> None:
            nonlocal answered, refusal
            if message["type"] == "http.response.start":
                if _is_plain_error(message):
                    refusal = message["status"]
                else:
                    answered = True
            if answered:
                await send(message)

        await self._app(scope, receive, send_unless_from_serve)
        if not answered:
            await error_response(_error(refusal, path), path)(scope, receive, send)


def _is_ours(path: str) -> bool:
    """The proxy also answers Serve's own routes, and those of any other application on the cluster."""
    return path.startswith("/v1/") or path in _PROBES or path in TGI_PATHS or path in _OTHER_PATHS


def _is_plain_error(start: Message) -> bool:
    """The API's own errors are all JSON."""
    return start["status"] >= 400 and dict(start["headers"]).get(b"content-type", b"").startswith(b"text/plain")


def _error(status: int | None, path: str) -> ApiError:
    if status is None:
        return unavailable("The ingress was lost before it answered this request. Send the request again.")
    if status == 429:
        return ApiError(429, "Serve's queue for the ingress is full. Try again later.")
    if status == 408 and path not in _PROBES:
        return ApiError(408, "The request took longer than Serve's request timeout allows.")
    return unavailable("No ingress can answer now. It may be starting or restarting; the server's log says which.")
