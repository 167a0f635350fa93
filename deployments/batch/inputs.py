"""The two kinds of input. Each is read once at the start, to number its rows and to tell it from other input."""

import hashlib
import json
import logging
import posixpath
from array import array
from collections.abc import Iterator, Sequence
from concurrent.futures import ThreadPoolExecutor
from contextlib import suppress
from itertools import count, islice
from typing import Any

from pyarrow.fs import FileType

from deployments.batch.rows import Line, Page, Row
from deployments.batch.storage import Location
from deployments.ingress.prepare import media_policy
from deployments.settings import Settings
from engine.checkpoint.spec import ModelSpec
from engine.errors import RequestError, SetupError
from engine.media.documents import open_document

logger = logging.getLogger(__name__)

_READERS = 8
_FILES_AT_ONCE = 1024  # so that a million files do not make a million futures


def parse_line(line: bytes, number: int) -> dict[str, Any]:
    try:
        request = json.loads(line.decode("utf-8-sig"))
    except (ValueError, RecursionError) as error:
        raise RequestError(f"Line {number} is not valid JSON in UTF-8: {error}") from None
    if not isinstance(request, dict):
        raise RequestError(f"Line {number} must be a JSON object with custom_id, url and body.")
    return request


def custom_id_of(row: Row, source: Location) -> Any:
    if isinstance(row, Page):
        return row.custom_id
    with suppress(RequestError):
        return parse_line(source.read(row.offset, row.size), row.number).get("custom_id")


def read_file(folder: Location, path: str, size: int, settings: Settings) -> bytes:
    """Raises a RequestError if the fault is the file's, and an OSError if it may be the storage's."""
    if size > (most := settings.max_download_bytes):
        raise RequestError(f"{path} has {size} bytes, and the limit is {most} (--max-download-bytes).")
    if not size:
        raise RequestError(f"{path} is empty, or is not a file.")
    try:
        return (folder / path).read()
    except (PermissionError, FileNotFoundError) as error:
        raise RequestError(f"{path} cannot be read: {error}") from None


class RequestFile:
    """A JSONL file in OpenAI's batch format. Each line that is not blank is a row."""

    page_counts = None

    def __init__(self, location: Location, settings: Settings) -> None:
        self.location, self._lines = location, array("q")  # the fields of each Line in turn
        first_uses: dict[bytes, int] = {}
        digest, offset, first_problem = hashlib.sha256(), 0, None
        with location.open() as file:
            for number in count(1):
                if not (line := file.readline(settings.payload_limit + 1)):
                    break
                digest.update(piece := line)
                while not piece.endswith(b"\n") and (piece := file.readline(2**20)):  # the line is over the limit
                    digest.update(piece)
                size, repeats = file.tell() - offset, 0
                if line.strip(b"\xef\xbb\xbf \t\r\n"):
                    try:
                        if (custom_id := parse_line(line, number).get("custom_id")) is not None:
                            key = hashlib.blake2b(json.dumps(custom_id).encode(), digest_size=16).digest()
                            repeats = first_uses.get(key, 0)
                            first_uses.setdefault(key, number)
                    except RequestError as error:
                        first_problem = first_problem or str(error)
                    self._lines.extend(Line(number, offset, size, repeats))
                offset += size
        if not first_uses:
            raise SetupError(
                f"No line of {location} is a request with a custom_id. It must be JSONL in OpenAI's batch format. "
                f"For pictures and PDFs, give --prompt. {first_problem or ''}".strip()
            )
        self.digest, self.num_rows = digest.hexdigest(), len(self._lines) // len(Line._fields)

    def rows(self) -> Iterator[Line]:
        fields = iter(self._lines)
        return map(Line._make, zip(*[fields] * len(Line._fields), strict=True))


class PageFolder:
    """A folder of pictures and PDFs, or one such file. Each page is a row.

    An earlier run's `page_counts` keep the rows' numbers the same, even if a file then ran into a time limit.
    """

    def __init__(
        self,
        location: Location,
        output: Location,
        settings: Settings,
        spec: ModelSpec,
        page_counts: Sequence[int] | None = None,
    ) -> None:
        self.location, self._sizes = _list(location, output)
        policy = media_policy(settings, spec)

        earlier = dict(zip(self._sizes, page_counts or (), strict=False))

        def survey(path: str) -> tuple[bytes, int]:
            """Only the name counts of a file that could not be opened, so mending it does not change the input."""
            if (pages := earlier.get(path)) != 0:
                try:
                    data = read_file(self.location, path, self._sizes[path], settings)
                    pages = pages or open_document(data, path, policy).num_pages
                    return json.dumps([path, hashlib.sha256(data).hexdigest()]).encode(), pages
                except RequestError as error:  # its row will say why
                    if pages:
                        raise SetupError(f"The input differs from an earlier run's, or a limit does. {error}") from None
            return json.dumps([path]).encode(), 0

        digest, counted, paths = hashlib.sha256(), list[int](), iter(self._sizes)
        with ThreadPoolExecutor(_READERS) as readers:
            while some := list(islice(paths, _FILES_AT_ONCE)):
                logger.info("Reading %s: %d of %d file(s) so far.", self.location, len(counted), len(self._sizes))
                for summary, pages in readers.map(survey, some):
                    digest.update(summary)
                    counted.append(pages)
        self.digest, self.page_counts = digest.hexdigest(), counted
        self.num_rows = sum(max(1, pages) for pages in self.page_counts)

    def rows(self) -> Iterator[Page]:
        numbers = count(1)
        for (path, size), pages in zip(self._sizes.items(), self.page_counts, strict=True):
            for page in range(1, pages + 1) if pages else [0]:
                yield Page(next(numbers), path, size, page, pages)


Input = RequestFile | PageFolder


def _list(location: Location, output: Location) -> tuple[Location, dict[str, int]]:
    """The folder and the sizes of its files, without hidden ones and without the job's own output."""
    if (info := location.info()).type == FileType.File:
        return Location(location.filesystem, posixpath.dirname(location.path)), {info.base_name: info.size}
    ours = f"{output}/" if output.filesystem == location.filesystem else "\0"
    found = {path: size for path, size in location.files().items() if not f"{location}/{path}".startswith(ours)}
    sizes = {path: size for path, size in found.items() if "/." not in f"/{path}"}
    if hidden := len(found) - len(sizes):
        logger.info("%d hidden file(s), with a dot at the start of a name, are left out.", hidden)
    if not sizes:
        raise SetupError(f"{location} holds no files.")
    return location, sizes
