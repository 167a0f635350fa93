"""Getting the bytes behind a request's URLs, without letting a client reach private addresses or files."""

import asyncio
import base64
import binascii
import ipaddress
import os
import socket
from collections.abc import Awaitable, Callable, Mapping
from contextlib import aclosing
from typing import BinaryIO
from urllib.parse import unquote, unquote_to_bytes, urlsplit

import httpx

from deployments.ingress.confined import open_inside
from deployments.ingress.errors import ApiError
from deployments.settings import Settings
from engine.errors import RequestError

MAX_REDIRECTS = 5
_AT_ONCE = 8
_HEADERS = {"User-Agent": "qwen2vl-serve", "Accept": "image/*,video/*,*/*;q=0.5", "Accept-Encoding": "identity"}
_ENCODINGS = ("identity", "gzip", "deflate")  # with others, or with layers, one packet can unpack to gigabytes
_NAT64 = ipaddress.ip_network("64:ff9b::/96")
_URL_SAFE_TO_STANDARD = bytes.maketrans(b"-_", b"+/")

Resolver = Callable[[str, int], Awaitable[list[str]]]
Hold = Callable[[int], None]  # it is told of so many more bytes, and raises an `ApiError` if there is no room for them


def hold_nothing(size: int) -> None:
    pass


class _Refused(Exception):
    """Completes the sentence "The file at ... "."""


class _Allowance:
    """What the downloads of one request share."""

    def __init__(self, limit: int, hold: Hold) -> None:
        self._limit, self._hold, self._spent = limit, hold, 0
        self.turns = asyncio.Semaphore(_AT_ONCE)

    def check(self, size: int) -> None:
        if self._spent + size > self._limit:
            raise _Refused(
                f"takes the request's downloads past the limit of {self._limit} bytes (--max-download-bytes)"
            )

    def spend(self, size: int) -> None:
        self.check(size)
        self._hold(size)
        self._spent += size


async def _resolve(host: str, port: int) -> list[str]:
    found = await asyncio.get_running_loop().getaddrinfo(host, port, type=socket.SOCK_STREAM)
    return list(dict.fromkeys(str(info[4][0]) for info in found))


class Fetcher:
    def __init__(
        self,
        settings: Settings,
        resolve: Resolver = _resolve,
        transport: httpx.AsyncBaseTransport | None = None,
    ) -> None:
        self._allowed = {host.lower() for host in settings.allowed_media_hosts}
        self._settings, self._resolve = settings, resolve
        # A bare transport keeps no cookies between users. Connections are made to addresses, not names, so one
        # that was kept open could be reused for a name that its certificate was never checked against.
        self._transport = transport or httpx.AsyncHTTPTransport(limits=httpx.Limits(max_keepalive_connections=0))

    async def fetch_all(self, urls: Mapping[str, str], hold: Hold = hold_nothing) -> dict[str, bytes]:
        """`urls` maps each distinct URL to its place in the request, which is how errors name it."""
        allowance, seconds = _Allowance(self._settings.max_download_bytes, hold), self._settings.max_download_seconds
        deadline = asyncio.get_running_loop().time() + seconds

        async def fetch(url: str, name: str) -> bytes:
            try:
                async with allowance.turns:
                    if is_inline(url):
                        return await asyncio.to_thread(_decode_data_url, url)
                    async with asyncio.timeout_at(deadline):
                        if url[:5].lower() == "file:":
                            return await self._read(url, allowance)
                        return await self._download(httpx.URL(url), allowance)
            except _Refused as refusal:
                problem = str(refusal)
            except TimeoutError:
                problem = f"was not fetched within the limit of {seconds:g} seconds (--max-download-seconds)"
            except (httpx.InvalidURL, ValueError):
                problem = "has a URL that is not valid"
            except (httpx.HTTPError, OSError) as error:
                problem = f"could not be fetched ({error or type(error).__name__})"
            raise RequestError(f"The file at {name} {problem}.", name)

        try:
            async with asyncio.TaskGroup() as group:
                tasks = {url: group.create_task(fetch(url, name)) for url, name in urls.items()}
        except* (RequestError, ApiError) as failures:
            raise failures.exceptions[0] from None
        return {url: task.result() for url, task in tasks.items()}

    async def _read(self, url: str, allowance: _Allowance) -> bytes:
        if not (folder := self._settings.allowed_local_media_path):
            raise _Refused("has a file: URL, and the server has no --allowed-local-media-path")
        with await asyncio.to_thread(_open_inside, folder, url) as file:
            allowance.spend(size := os.fstat(file.fileno()).st_size)
            return await asyncio.to_thread(file.read, size)

    async def _download(self, url: httpx.URL, allowance: _Allowance) -> bytes:
        for _ in range(MAX_REDIRECTS + 1):
            async with aclosing(await self._get(url)) as response:
                if response.has_redirect_location:
                    url = url.join(response.headers["location"])
                    continue
                if response.status_code != 200:
                    raise _Refused(f"could not be fetched: its host answered {response.status_code}")
                if (encoding := response.headers.get("content-encoding", "").lower() or "identity") not in _ENCODINGS:
                    raise _Refused(f"was sent with the Content-Encoding {encoding!r:.50}, which is not read")
                if (length := response.headers.get("content-length", "")).isdecimal():
                    allowance.check(int(length))
                parts = []
                async for part in response.aiter_bytes():
                    allowance.spend(len(part))
                    parts.append(part)
                return b"".join(parts)
        raise _Refused(f"redirects more than {MAX_REDIRECTS} times")

    async def _get(self, url: httpx.URL) -> httpx.Response:
        """Connects to the very address that was checked, so that a second DNS answer cannot differ."""
        if url.scheme not in ("http", "https") or not url.host:
            raise _Refused("must have an http, https or data URL")
        host, port = url.raw_host.decode(), url.port or (443 if url.scheme == "https" else 80)
        if not 0 < port < 2**16:
            raise httpx.InvalidURL("port")
        addresses = await self._resolve(host, port)
        spellings = {host, f"[{host}]", f"{host}:{port}", f"[{host}]:{port}"}
        if not spellings & self._allowed and not all(map(is_public, addresses)):
            raise _Refused(f"is on {host}, a private or loopback address that --allowed-media-hosts does not name")
        headers = _HEADERS | {"Host": url.netloc.decode()}
        if url.userinfo:
            headers["Authorization"] = "Basic " + base64.b64encode(f"{url.username}:{url.password}".encode()).decode()
        extensions = {"sni_hostname": host, "timeout": {"connect": self._settings.max_download_seconds / 3}}
        for address in addresses:
            request = httpx.Request("GET", url.copy_with(host=address), headers=headers, extensions=extensions)
            try:
                return await self._transport.handle_async_request(request)
            except (httpx.ConnectError, httpx.ConnectTimeout):
                if address == addresses[-1]:
                    raise
        raise _Refused(f"is on {host}, which has no address")


def is_inline(url: str) -> bool:
    return url[:5].lower() == "data:"


def is_public(address: str) -> bool:
    ip = ipaddress.ip_address(address)
    if isinstance(ip, ipaddress.IPv6Address):  # some are only wrappers for an IPv4 address
        wrapped = ipaddress.IPv4Address(int(ip) & 0xFFFFFFFF) if ip in _NAT64 else ip.ipv4_mapped or ip.sixtofour
        if wrapped is None and (ip.is_site_local or ip.is_reserved):
            return False
        ip = wrapped or ip
    return ip.is_global and not ip.is_multicast


def _open_inside(folder: str, url: str) -> BinaryIO:
    """One refusal for every cause, so that a client learns nothing about what lies outside the folder."""
    parts = urlsplit(url)
    path = unquote(parts.path)
    if parts.netloc in ("", "localhost") and os.path.isabs(path) and (file := open_inside(folder, path)):
        return file
    raise _Refused("is not a readable file under --allowed-local-media-path")


def _decode_data_url(url: str) -> bytes:
    """The media type is not read: the bytes say what they are."""
    header, comma, payload = url.partition(",")
    if not comma:
        raise _Refused("has a data URL without a comma")
    data = unquote_to_bytes(payload)
    if not header.strip().lower().endswith("base64"):
        return data
    data = data.translate(_URL_SAFE_TO_STANDARD, delete=b" \t\r\n").rstrip(b"=")
    try:
        return base64.b64decode(data + b"=" * (-len(data) % 4), validate=True)
    except binascii.Error:
        raise _Refused("has a data URL that is not valid base64") from None
