"""What must be known about a video file before FFmpeg opens it."""

import re
from collections import deque
from collections.abc import Iterator

NAMES = "MP4, MOV, WebM, Matroska, AVI, GIF, animated PNG, WebP, AVIF, HEIF"

_SIGNATURES = {b"\x1a\x45\xdf\xa3": "matroska", b"RIFF": "avi", b"GIF8": "gif"}
_COUNT_AT = {b"stsz": 12, b"stz2": 12, b"trun": 8, b"elst": 8}  # the offset from a box's name to its count
_FRAGMENT_STARTS = (b"moof", b"styp")
_COUNTED = re.compile(b"|".join([*_COUNT_AT, b"cmov"]))


def demuxer(data: bytes) -> str:
    """Chooses the demuxer, since some of FFmpeg's formats, such as playlists, name other files and URLs.

    `format_whitelist` would not be enough, because `index_exceeds` must run on MP4s alone, before FFmpeg opens them.
    """
    return _SIGNATURES.get(data[:4], "mov")


def whole_fragments(mp4: bytes) -> bytes:
    """Drops a last fragment that was cut off before its frames, since FFmpeg may refuse the whole file for it."""
    [(start, _)] = deque(_outside_media(mp4), maxlen=1)
    return mp4[:start] if start and mp4[start + 4 : start + 8] in _FRAGMENT_STARTS else mp4


def avi_is_cut_short(avi: bytes) -> bool:
    return 8 + int.from_bytes(avi[4:8], "little") > len(avi)


def gif_is_cut_short(gif: bytes) -> bool:
    """A complete GIF ends with an empty block and a semicolon, after which some programs add padding."""
    return b"\0;" not in gif[-64:]


def index_exceeds(mp4: bytes, limit: int) -> bool:
    """FFmpeg builds an MP4's index on opening it, and a kilobyte can declare gigabytes of entries.

    Boxes are searched for and not walked, because FFmpeg accepts them in more places than the standard does.
    """
    samples, edits = 0, 1
    for start, end in _outside_media(mp4):
        for box in _COUNTED.finditer(mp4, start, end):
            if box[0] == b"cmov":  # a compressed index, whose size cannot be seen
                return True
            at = box.start() + _COUNT_AT[box[0]]
            count = int.from_bytes(mp4[at : at + 4])
            if box[0] == b"elst":  # each edit may repeat every sample
                edits = max(edits, count)
            else:
                samples += max(1, count)
            if samples * edits > limit:
                return True
    return False


def _outside_media(mp4: bytes) -> Iterator[tuple[int, int]]:
    """Yields the ranges between the `mdat` boxes, whose compressed frames could spell any name by chance."""
    start = at = 0
    while at + 8 <= len(mp4):
        size = int.from_bytes(mp4[at : at + 4]) or len(mp4) - at
        if size == 1:
            size = int.from_bytes(mp4[at + 8 : at + 16])
        if size < 8:
            break
        if mp4[at + 4 : at + 8] == b"mdat":
            yield start, at
            start = min(at + size, len(mp4))
        at += size
    yield start, len(mp4)
