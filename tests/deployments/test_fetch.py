"""Fetching, with a mock resolver and a mock transport: nothing here opens a socket."""

import asyncio
import base64
import socket
from urllib.parse import quote_from_bytes

import httpx
import pytest

from deployments import fetch
from deployments.fetch import Fetcher, is_public
from engine.errors import RequestError

PUBLIC = "93.184.216.34"
DNS = {"public.test": [PUBLIC], "inside.test": ["10.1.2.3"], "both.test": [PUBLIC, "127.0.0.1"]}
FILE = bytes(range(256)) + b"\xff\xfe\xfb"


def get(url, handler=lambda request: httpx.Response(200, content=FILE), allowed=(), dns=DNS):
    async def resolve(host, port):
        return dns.get(host) or [socket.getaddrinfo(host, port, flags=socket.AI_NUMERICHOST)[0][4][0]]

    return asyncio.run(Fetcher(allowed, resolve, httpx.MockTransport(handler)).fetch_all({url: "here"}))[url]


def never(request):
    pytest.fail(f"connected to {request.url}")


def test_it_connects_to_the_address_that_it_checked():
    seen = []
    get("https://public.test:8443/a?b=c", lambda request: seen.append(request) or httpx.Response(200))
    [request] = seen
    assert str(request.url) == f"https://{PUBLIC}:8443/a?b=c"
    assert (request.headers["Host"], request.extensions["sni_hostname"]) == ("public.test:8443", "public.test")
    assert request.headers["User-Agent"]


@pytest.mark.parametrize(
    "address",
    "127.0.0.1 0.0.0.0 10.0.0.1 172.16.0.1 192.168.1.1 169.254.1.1 100.64.0.1 224.0.0.1 "
    ":: ::1 fd00::1 fe80::1 fec0::1 ::ffff:10.0.0.1 64:ff9b::a00:1 2002:a00:1:: ::10.0.0.1".split(),
)
def test_addresses_that_are_not_public(address):
    assert not is_public(address)


@pytest.mark.parametrize("address", [PUBLIC, f"::ffff:{PUBLIC}", f"64:ff9b::{PUBLIC}", "2606:2800:220:1::1"])
def test_addresses_that_are_public(address):
    assert is_public(address)


@pytest.mark.parametrize("host", ["inside.test", "both.test", "127.0.0.1", "[::1]"])
def test_private_hosts_are_refused(host):
    with pytest.raises(RequestError, match="--allowed-media-hosts"):
        get(f"http://{host}/a", never)


@pytest.mark.parametrize("allowed", ["inside.test", "INSIDE.test", "inside.test:80"])
def test_unless_they_are_named(allowed):
    assert get("http://inside.test/a", allowed=[allowed]) == FILE
    with pytest.raises(RequestError):
        get("http://inside.test:81/a", never, allowed=["inside.test:80", "other.test"])


@pytest.mark.parametrize(
    ("location", "message"),
    [
        ("http://inside.test/a", "--allowed-media-hosts"),
        ("file:///a.png", "http, https or data"),
        ("/a", "more than 5"),
    ],
)
def test_each_redirect_is_checked(location, message):
    def redirect(request):
        assert request.url.host == PUBLIC
        return httpx.Response(302, headers={"Location": location})

    with pytest.raises(RequestError, match=message):
        get("http://public.test/a", redirect)


def test_the_next_address_is_tried():
    def only_ipv4(request):
        if request.url.host != PUBLIC:
            raise httpx.ConnectError("unreachable")
        return httpx.Response(200, content=FILE)

    assert get("http://two.test/", only_ipv4, dns={"two.test": ["2606:2800:220:1::1", PUBLIC]}) == FILE


def test_size_and_time_are_bounded(monkeypatch):
    async def endless(pause):
        while True:
            await asyncio.sleep(pause)
            yield b"x" * 100

    monkeypatch.setattr(fetch, "MAX_BYTES", 1000)
    with pytest.raises(RequestError, match="1000 bytes"):
        get("http://public.test/", lambda request: httpx.Response(200, content=endless(0)))
    monkeypatch.setattr(fetch, "MAX_SECONDS", 0.05)
    with pytest.raises(RequestError, match=r"0\.05 seconds"):
        get("http://public.test/", lambda request: httpx.Response(200, content=endless(60)))


def test_a_status_is_reported():
    with pytest.raises(RequestError, match=r"at here .* answered 403"):
        get("http://public.test/", lambda request: httpx.Response(403))


@pytest.mark.parametrize(
    "url", ["", "a.png", "http://", "http://[x", "http://public.test:99999/", "http://a\nb", "data:x"]
)
def test_bad_urls(url):
    with pytest.raises(RequestError):
        get(url, never)


@pytest.mark.parametrize(
    "url",
    [
        "data:image;base64," + base64.b64encode(FILE).decode(),
        "DATA:;charset=utf-8;BASE64," + base64.encodebytes(FILE).decode(),
        "data:image/png;base64," + base64.urlsafe_b64encode(FILE).decode().rstrip("="),
        "data:image/png;base64," + quote_from_bytes(base64.b64encode(FILE)),
        "data:image/png," + quote_from_bytes(FILE),
    ],
    ids=["no subtype", "wrapped", "url-safe", "escaped", "not base64"],
)
def test_data_urls(url):
    assert get(url, never) == FILE
