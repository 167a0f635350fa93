"""What Pillow and PyAV do not pass on from the boxes of an MP4, MOV, AVIF or HEIF file (ISO/IEC 14496-12 and 23008-12).

A box that is missing or cut short reads as empty, since a viewer shows the picture without it.
"""

import math
import struct
from collections.abc import Iterator
from fractions import Fraction
from typing import NamedTuple

from PIL.Image import Transpose

from engine.media.base import Size
from engine.media.framing import Crop, Transform, framed_size

Properties = dict[bytes, memoryview]  # by name, in the file's order

_EMPTY = memoryview(b"")
_MAX_CHILDREN = 4096  # so that a file of nothing but tiny boxes is not slow to read
_ANTICLOCKWISE = {1: Transpose.ROTATE_90, 2: Transpose.ROTATE_180, 3: Transpose.ROTATE_270}
_ALPHA_NAMES = (b"urn:mpeg:mpegB:cicp:systems:auxiliary:alpha", b"urn:mpeg:hevc:2015:auxid:1")


class TrackBox(NamedTuple):
    id: int
    properties: Properties
    alpha_of: int | None  # the track whose opacity this one holds
    premultiplied: bool


def is_still(file: bytes) -> bool:
    """Whether this is an AVIF or HEIF file that holds pictures and no sequence."""
    data = memoryview(file)
    return file[4:8] == b"ftyp" and bool(_find(data, b"meta")) and not _find(data, b"moov")


def picture_properties(file: bytes) -> Properties:
    """Returns the properties of the primary picture. In a sequence, that is the cover."""
    meta = _find(memoryview(file), b"meta")[4:]
    primary, lists = int.from_bytes(_find(meta, b"pitm")[4:8]), _find(meta, b"iprp")
    known = dict(enumerate(_children(_find(lists, b"ipco")), start=1))
    for name, box in _children(lists):
        if name == b"ipma" and (indices := _associations(box, primary)):
            return dict(known[index] for index in indices if index in known)
    return {}


def tracks(file: bytes) -> list[TrackBox]:
    return [_track(box) for name, box in _children(_find(memoryview(file), b"moov")) if name == b"trak"]


def steps(properties: Properties, size: Size) -> list[Transform]:
    """Returns the crops and turns, which the standard applies in the order in which they are listed."""
    found: list[Transform] = []
    for name, box in properties.items():
        if name == b"clap" and (crop := _clean_aperture(box, framed_size(size, found))):
            found.append(crop)
        elif name == b"irot" and box and box[0] & 3:
            found.append(_ANTICLOCKWISE[box[0] & 3])
        elif name == b"imir" and box:
            found.append(Transpose.FLIP_LEFT_RIGHT if box[0] & 1 else Transpose.FLIP_TOP_BOTTOM)
    return found


def pixel_aspect(properties: Properties) -> Fraction:
    box = properties.get(b"pasp", _EMPTY)
    width, height = int.from_bytes(box[:4]), int.from_bytes(box[4:8])
    return Fraction(width, height) if width and height else Fraction(1)


def _clean_aperture(clap: memoryview, size: Size) -> Crop | None:
    """The box holds four fractions: a width, a height, and how far their centre is from the picture's."""
    if len(clap) < 32 or not all((numbers := struct.unpack_from(">4IiIiI", clap))[1::2]):
        return None
    width, height, across, down = map(Fraction, numbers[::2], numbers[1::2])
    left, top = math.floor(across + (size[0] - width) / 2), math.floor(down + (size[1] - height) / 2)
    edges = left, top, size[0] - left - round(width), size[1] - top - round(height)
    crop = Crop(*(max(0, edge) for edge in edges))
    return crop if any(crop) else None


def _associations(ipma: memoryview, item: int) -> list[int]:
    """Returns the indices of an item's properties. The top bit of each only marks the property as essential."""
    if len(ipma) < 8:
        return []
    id_bytes, index_bytes, at = 4 if ipma[0] else 2, 1 + (ipma[3] & 1), 8
    for _ in range(min(int.from_bytes(ipma[4:8]), _MAX_CHILDREN)):
        start = at + id_bytes + 1
        end = start + index_bytes * int.from_bytes(ipma[start - 1 : start])
        if int.from_bytes(ipma[at : at + id_bytes]) == item:
            mask = 2 ** (8 * index_bytes - 1) - 1
            return [int.from_bytes(ipma[i : i + index_bytes]) & mask for i in range(start, end, index_bytes)]
        at = end
    return []


def _track(trak: memoryview) -> TrackBox:
    header = _find(trak, b"tkhd")
    id_at = 20 if header[:1] == b"\1" else 12  # version 1 has times of 64 bits
    _, entry = next(_children(_find(trak, b"mdia", b"minf", b"stbl", b"stsd")[8:]), (b"", _EMPTY))
    properties = dict(_children(entry[78:]))  # after the fixed fields of a visual sample entry
    is_alpha = bytes(properties.get(b"auxi", _EMPTY)[4:64]).rstrip(b"\0") in _ALPHA_NAMES
    alpha_of = int.from_bytes(_find(trak, b"tref", b"auxl")[:4]) if is_alpha else None
    return TrackBox(
        int.from_bytes(header[id_at : id_at + 4]), properties, alpha_of, bool(_find(trak, b"tref", b"prem"))
    )


def _find(box: memoryview, *path: bytes) -> memoryview:
    for wanted in path:
        box = next((child for name, child in _children(box) if name == wanted), _EMPTY)
    return box


def _children(box: memoryview) -> Iterator[tuple[bytes, memoryview]]:
    for _ in range(_MAX_CHILDREN):
        size, header = int.from_bytes(box[:4]) or len(box), 8
        if size == 1:
            size, header = int.from_bytes(box[8:16]), 16
        if min(size, len(box)) < header:
            return
        yield bytes(box[4:8]), box[header:size]
        box = box[size:]
