"""How promptly /health answers, and what memory the server takes, under many waiting image requests.

python -m scripts.bench.waiting
"""

import argparse
import asyncio
import json
import resource
import statistics
import tempfile
import time
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path
from threading import Event

import httpx

from deployments.cli.bench.load import picture_url
from deployments.cli.server_process import Server, qwen2vl_serve
from scripts.models.standin import write_standin


def probe(server: Server, until: Event) -> str:
    times, failures = [], 0
    with httpx.Client(base_url=server.url, timeout=60) as client:
        while not until.wait(0.1):
            started = time.perf_counter()
            failures += client.get("/health").status_code != 200
            times.append(1000 * (time.perf_counter() - started))
    return f"/health median {statistics.median(times):.0f} ms, longest {max(times):.0f} ms, {failures} failed"


def memory(server: Server) -> str:
    kinds = ("ProxyActor", "Ingress", "Scheduler")
    return ", ".join(f"{kind} {server.actors(kind)[0].memory_full_info().pss / 2**20:.0f} MiB" for kind in kinds)


async def send(server: Server, body: bytes) -> asyncio.StreamWriter:
    """Returns once the request is queued.

    It uses a bare socket, since an HTTP client's pool would be the bottleneck.
    """
    url = httpx.URL(server.url)
    reader, writer = await asyncio.open_connection(url.host, url.port)
    writer.write(b"POST /v1/chat/completions HTTP/1.1\r\nHost: x\r\nContent-Length: %d\r\n\r\n%s" % (len(body), body))
    if b" 200 " not in (status := await reader.readline()):
        raise RuntimeError(status.decode())
    return writer


async def measure(server: Server, bodies: list[bytes]) -> None:
    with ThreadPoolExecutor(1) as pool:
        for stage in ("idle", "arriving", "waiting"):
            done, started = Event(), time.monotonic()
            probing = pool.submit(probe, server, done)
            try:
                if stage == "arriving":
                    connections = await asyncio.gather(*(send(server, body) for body in bodies))
                else:
                    await asyncio.sleep(10)
            finally:
                done.set()
            print(f"{stage}, {time.monotonic() - started:.0f} s: {probing.result()}; {memory(server)}", flush=True)
    for connection in connections:
        connection.close()


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--requests", type=int, default=1600)
    count = parser.parse_args().requests
    _, most_files = resource.getrlimit(resource.RLIMIT_NOFILE)
    resource.setrlimit(resource.RLIMIT_NOFILE, (most_files, most_files))  # a socket each, here and in the server
    images = ([{"type": "image_url", "image_url": picture_url(448, 448, seed)}] for seed in range(count))
    endless = {"stream": True, "ignore_eos": True}
    bodies = [json.dumps({"messages": [{"role": "user", "content": image}], **endless}).encode() for image in images]
    with tempfile.TemporaryDirectory() as folder:
        write_standin("tiny", Path(folder))
        with qwen2vl_serve("--model-id", folder, "--max-batch-size", 1) as server:
            server.wait_until_serving()
            asyncio.run(measure(server, bodies))


if __name__ == "__main__":
    main()
