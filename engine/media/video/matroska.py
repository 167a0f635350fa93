"""What PyAV does not pass on from a Matroska or WebM file (RFC 9559): its crop, and whether parts of it are missing."""

from collections.abc import Iterator
from itertools import islice
from typing import NamedTuple

from engine.media.framing import Crop

_SEGMENT, _CLUSTER, _TRACKS, _TRACK, _VIDEO = 0x18538067, 0x1F43B675, 0x1654AE6B, 0xAE, 0xE0
_CROP = (0x54CC, 0x54BB, 0x54DD, 0x54AA)  # left, top, right and bottom
_DISPLAY_WIDTH = 0x54B0
# The file's header, the seek head, the information, the tracks, the cues, the attachments, the chapters and the tags.
_WITHOUT_FRAMES = {0x1A45DFA3, 0x114D9B74, 0x1549A966, _TRACKS, 0x1C53BB6B, 0x1941A469, 0x1043A770, 0x1254C367}
# The time, the silent tracks, the position, the previous size, three kinds of block, a checksum and padding.
_IN_A_CLUSTER = {0xE7, 0x5854, 0xA7, 0xAB, 0xA3, 0xA0, 0xAF, 0xBF, 0xEC}
_MAX_HEADER_ELEMENTS = 4096


class _Element(NamedTuple):
    id: int
    start: int  # of its content
    end: int  # the same as `start` if a live recording left its size open


def crop(file: bytes) -> tuple[Crop | None, bool]:
    """Returns the first video track's crop, and whether that track gives a display size."""
    elements = islice(_elements(file, 0, len(file), {_SEGMENT, _TRACKS, _TRACK}), _MAX_HEADER_ELEMENTS)
    if (video := next((element for element in elements if element.id == _VIDEO), None)) is None:
        return None, False
    fields = {
        field.id: int.from_bytes(file[field.start : min(field.end, field.start + 8)])
        for field in islice(_elements(file, video.start, video.end, set()), _MAX_HEADER_ELEMENTS)
    }
    edges = Crop(*(fields.get(edge, 0) for edge in _CROP))
    return edges if any(edges) else None, _DISPLAY_WIDTH in fields


def is_broken(file: bytes, max_elements: int) -> bool:
    """Whether the clusters are cut short or garbled. FFmpeg then goes on to the next one without an error."""
    declared, segment_end, in_clusters = 0, 0, False
    for element in islice(_elements(file, 0, len(file), {_SEGMENT, _CLUSTER}), max_elements):
        if 0 < segment_end < element.start:  # what follows the segment is no part of the video
            break
        if element.id in (_SEGMENT, _CLUSTER):
            declared, in_clusters = max(declared, element.end), element.id == _CLUSTER
            if element.id == _SEGMENT and element.end > element.start:
                segment_end = element.end
        elif element.id in _WITHOUT_FRAMES:
            if element.end > len(file):  # the cut came after the last frame
                return False
            in_clusters = False
        elif in_clusters and (element.id not in _IN_A_CLUSTER or element.end > len(file)):
            return True
    return declared > len(file)


def _elements(file: bytes, at: int, end: int, entered: set[int]) -> Iterator[_Element]:
    """Yields elements in the file's order, and descends into those in `entered`.

    A number's leading zeros give its length.
    """
    while at < min(end, len(file)):
        size_at = at + 9 - file[at].bit_length()
        length = 9 - int.from_bytes(file[size_at : size_at + 1]).bit_length()
        start, unknown = size_at + length, 2 ** (7 * length) - 1
        size = int.from_bytes(file[size_at:start]) & unknown
        element = _Element(int.from_bytes(file[at:size_at]), start, start if size == unknown else start + size)
        yield element
        at = element.start if element.id in entered else element.end
