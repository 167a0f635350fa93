import asyncio
import socket

import httpx
import pytest
import uvicorn
from starlette.responses import JSONResponse
from uvicorn.config import HTTP_PROTOCOLS

from deployments.proxy import middleware


@pytest.mark.parametrize(("age", "connections"), [(middleware.CONNECTION_SECONDS, 1), (0, 3)])
def test_a_busy_client_is_moved_off_an_old_connection_without_an_error(monkeypatch, age, connections):
    monkeypatch.setitem(HTTP_PROTOCOLS, "auto", HTTP_PROTOCOLS["auto"])
    monkeypatch.setattr(middleware, "CONNECTION_SECONDS", age)
    middleware.set_up()

    async def app(scope, receive, send):
        await JSONResponse(scope["client"][1])(scope, receive, send)

    async def ports():
        listener = socket.create_server(("127.0.0.1", 0))
        server = uvicorn.Server(uvicorn.Config(app, lifespan="off", log_config=None))
        serving = asyncio.create_task(server.serve([listener]))
        async with httpx.AsyncClient(trust_env=False) as client:
            seen = {(await client.post(f"http://127.0.0.1:{listener.getsockname()[1]}")).json() for _ in range(3)}
        server.should_exit = True
        await serving
        return seen

    assert len(asyncio.run(ports())) == connections
