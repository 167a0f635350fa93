"""Fetching, with a mock resolver and a mock transport: nothing here opens a socket."""

import asyncio
import base64
import gzip
import os
import socket
from urllib.parse import quote_from_bytes

import httpx
import pytest

from deployments.ingress.media.fetch import Fetcher, is_public
from deployments.settings import Settings
from engine.errors import RequestError

PUBLIC = "93.184.216.34"
DNS = {"public.test": [PUBLIC], "inside.test": ["10.1.2.3"], "both.test": [PUBLIC, "127.0.0.1"]}
FILE = bytes(range(256)) + b"\xff\xfe\xfb"


def get(url, handler=lambda request: httpx.Response(200, content=FILE), allowed=(), dns=DNS, **settings):
    async def resolve(host, port):
        return dns.get(host) or [socket.getaddrinfo(host, port, flags=socket.AI_NUMERICHOST)[0][4][0]]

    fetcher = Fetcher(Settings(allowed_media_hosts=allowed, **settings), resolve, httpx.MockTransport(handler))
    return asyncio.run(fetcher.fetch_all({url: "here"}))[url]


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


def test_size_and_time_are_bounded():
    async def endless(pause):
        while True:
            await asyncio.sleep(pause)
            yield b"x" * 100

    with pytest.raises(RequestError, match=r"1000 bytes \(--max-download-bytes"):
        get("http://public.test/", lambda request: httpx.Response(200, content=endless(0)), max_download_bytes=1000)
    with pytest.raises(RequestError, match=r"0\.05 seconds \(--max-download-seconds"):
        get("http://public.test/", lambda request: httpx.Response(200, content=endless(60)), max_download_seconds=0.05)
    with pytest.raises(RequestError, match="--max-download-bytes"):  # without waiting for the body
        get(
            "http://public.test/",
            lambda _: httpx.Response(200, headers={"Content-Length": "9" * 10}, content=endless(60)),
        )


def test_compression_counts_as_unpacked_and_has_one_layer():
    def sending(encoding, content):
        return lambda request: httpx.Response(200, headers={"Content-Encoding": encoding}, content=content)

    packed = gzip.compress(bytes(5000))
    assert get("http://public.test/", sending("gzip", packed)) == bytes(5000)
    with pytest.raises(RequestError, match="--max-download-bytes"):
        get("http://public.test/", sending("gzip", packed), max_download_bytes=1000)
    with pytest.raises(RequestError, match="Content-Encoding"):
        get("http://public.test/", sending("gzip, gzip", gzip.compress(packed)))


def test_urls_are_fetched_at_once_and_share_one_allowance():
    async def fetch(limit):
        together = asyncio.Barrier(3)

        async def answer(request):
            await together.wait()
            return httpx.Response(200, content=FILE)

        async def resolve(host, port):
            return [PUBLIC]

        fetcher = Fetcher(
            Settings(max_download_bytes=limit, max_download_seconds=2), resolve, httpx.MockTransport(answer)
        )
        return await fetcher.fetch_all({f"http://public.test/{i}": "here" for i in range(3)})

    assert list(asyncio.run(fetch(3 * len(FILE))).values()) == [FILE] * 3
    with pytest.raises(RequestError, match="--max-download-bytes"):
        asyncio.run(fetch(3 * len(FILE) - 1))


@pytest.fixture
def folder(tmp_path):
    inside = tmp_path / "media"
    (inside / "sub").mkdir(parents=True)
    (tmp_path / "media-2").mkdir()
    for path in (inside / "sub" / "a b.png", tmp_path / "outside.png", tmp_path / "media-2" / "a.png"):
        path.write_bytes(FILE)
    for name, target in {"near": "sub/a b.png", "far": "../outside.png", "up": "..", "loop": "loop"}.items():
        (inside / name).symlink_to(target)
    os.mkfifo(inside / "pipe")
    return str(inside)


@pytest.mark.parametrize("url", ["file://{}/sub/a%20b.png", "FILE://localhost{}/sub/../near", "file:{}/near"])
def test_files_are_read_only_from_an_allowed_folder(folder, url):
    assert get(url.format(folder), never, allowed_local_media_path=folder) == FILE
    with pytest.raises(RequestError, match="no --allowed-local-media-path"):
        get(url.format(folder), never)
    with pytest.raises(RequestError, match="--max-download-bytes"):
        get(url.format(folder), never, allowed_local_media_path=folder, max_download_bytes=100)


@pytest.mark.parametrize(
    "path", "/../outside.png /%2e%2e/outside.png -2/a.png /far /up/outside.png /loop /pipe /sub / /none /a%00".split()
)
def test_nothing_else_is_read(folder, path):
    with pytest.raises(RequestError, match="not a readable file under"):
        get(f"file://{folder}{path}", never, allowed_local_media_path=folder)


@pytest.mark.parametrize("path", ["far", "up/outside.png"])
def test_a_link_made_after_the_check_is_not_followed(folder, path, monkeypatch):
    monkeypatch.setattr(os.path, "realpath", lambda path, **_: path)
    with pytest.raises(RequestError, match="not a readable file under"):
        get(f"file://{folder}/{path}", never, allowed_local_media_path=folder)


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
