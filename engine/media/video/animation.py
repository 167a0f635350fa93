"""Reading a picture file that was sent as a video: WebP, animated PNG, and AVIF or HEIF without a sequence.

Pillow tells a frame's duration only once it has decoded the frame, so the durations are read from the chunks here.
"""

import math
from collections.abc import Generator, Iterator, Sequence
from itertools import accumulate, islice

from engine.errors import RequestError
from engine.media import boxes
from engine.media.base import Media
from engine.media.framing import framed
from engine.media.images import ImageFile, as_seen
from engine.media.video.reader import Picture, check_frame_count, too_long

_PNG = b"\x89PNG\r\n\x1a\n"
# Browsers show a frame that asks for 0.01 seconds or less for 0.1 seconds.
_SHORTEST_SECONDS, _USUAL_SECONDS = 0.01, 0.1
_COMPOSING_BYTES = 16  # for each pixel: the frame before, the area to restore, the new part, and the frame on show
_MAX_CHUNKS = 2**20


def is_animation(data: bytes) -> bool:
    return _is_webp(data) or _declared_png_frames(data) > 0 or boxes.is_still(data)


class Animation:
    def __init__(self, data: bytes, video: Media) -> None:
        self._video, self.lost_frames = video, 0
        durations: list[float] = []
        if _is_webp(data):
            frames = [(start, end) for name, start, end in self._all(_webp_chunks(data)) if name == b"ANMF"]
            whole = [(start, end) for start, end in frames if end <= len(data)]
            durations = [int.from_bytes(data[start + 12 : start + 15], "little") / 1000 for start, _ in whole]
            if whole and 8 + int.from_bytes(data[4:8], "little") > len(data):  # libwebp refuses a file that is cut off
                end = whole[-1][1]
                data, self.lost_frames = b"RIFF" + (end - 8).to_bytes(4, "little") + data[8:end], 1
        elif declared := _declared_png_frames(data):
            controls = [start for name, start, _ in self._all(_png_chunks(data)) if name == b"fcTL"]
            durations = [_png_seconds(data[start + 20 : start + 24]) for start in controls[:declared]]
            self.lost_frames = declared - len(durations)
        check_frame_count(video, len(durations))
        shown = [seconds if seconds > _SHORTEST_SECONDS else _USUAL_SECONDS for seconds in durations or [0]]
        *self.starts, self.seconds = accumulate(shown, initial=0.0)
        self._moves = bool(durations)
        self._file = ImageFile(data, video.spec, video.name, policy=video.policy)
        self.size, self.longest_side = self._file.size, max(self._file.size)
        self.reading_bytes = self._file.reading_bytes + self._moves * _COMPOSING_BYTES * math.prod(self.size)

    def pictures(self, chosen: Sequence[int]) -> Generator[Picture, None, None]:
        """Each frame is drawn over the one before, so the first damaged one ends the animation, as in a browser."""
        done, picture = 0, None
        with self._file.reading():
            image = self._file.open()
        with image:
            # A PNG may begin with a picture for viewers that cannot animate. A HEIF opens at its primary picture.
            first = image.tell() + (self._moves and image.info.get("default_image", False))
            for index in range(chosen[-1] + 1):
                self._video.check_wanted()
                try:
                    with self._file.reading():
                        image.seek(first + index)
                        seen = framed(as_seen(image), self._file.steps)
                        picture = Picture(image.copy() if seen is image and self._moves else seen)
                        picture.image.load()
                except RequestError:
                    if picture is None:
                        raise
                    self.lost_frames += len(self.starts) - index
                    yield from [picture] * (len(chosen) - done)
                    return
                while done < len(chosen) and chosen[done] == index:
                    yield picture
                    done += 1

    def _all(self, chunks: Iterator[tuple[bytes, int, int]]) -> Iterator[tuple[bytes, int, int]]:
        yield from islice(chunks, _MAX_CHUNKS)
        if next(chunks, None):
            raise too_long(self._video, f"has more than {_MAX_CHUNKS} chunks")


def _is_webp(data: bytes) -> bool:
    return data[:4] == b"RIFF" and data[8:12] == b"WEBP"


def _declared_png_frames(data: bytes) -> int:
    """Returns zero for anything but an animated PNG."""
    for name, start, _ in islice(_png_chunks(data), _MAX_CHUNKS) if data.startswith(_PNG) else ():
        if name in (b"acTL", b"IDAT"):
            return int.from_bytes(data[start : start + 4]) if name == b"acTL" else 0
    return 0


def _png_seconds(delay: bytes) -> float:
    return int.from_bytes(delay[:2]) / (int.from_bytes(delay[2:]) or 100)


def _png_chunks(data: bytes) -> Iterator[tuple[bytes, int, int]]:
    """Yields each chunk's name, and where its content starts and ends."""
    at = len(_PNG)
    while at + 8 <= len(data):
        end = at + 8 + int.from_bytes(data[at : at + 4])
        yield data[at + 4 : at + 8], at + 8, end
        at = end + 4


def _webp_chunks(data: bytes) -> Iterator[tuple[bytes, int, int]]:
    at = 12
    while at + 8 <= len(data):
        size = int.from_bytes(data[at + 4 : at + 8], "little")
        end = at + 8 + size + size % 2
        yield data[at : at + 4], at + 8, end
        at = end
