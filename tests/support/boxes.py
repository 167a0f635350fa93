"""Adding to an MP4, AVIF or HEIF file the boxes that no encoder at hand writes."""

import struct


def box(name, content):
    return struct.pack(">I4s", 8 + len(content), name) + content


def clap(width, height, across=0, down=0):
    """The offsets are those of the crop's centre from the picture's, and may end in a half."""
    return box(b"clap", struct.pack(">8i", width, 1, height, 1, int(2 * across), 2, int(2 * down), 2))


def irot(quarters):
    return box(b"irot", bytes([quarters]))


def imir(axis):
    return box(b"imir", bytes([axis]))


def with_picture_properties(file, *added):
    """The first item of an AVIF or HEIF gets these as essential properties, after those that it has."""
    data, ipco = bytearray(file), file.index(b"ipco") - 4
    at, count = ipco + 8, 0
    while at < ipco + _number(data, ipco):
        at, count = at + _number(data, at), count + 1
    ipma = file.index(b"ipma") - 4
    end = ipma + 19 + data[ipma + 18]
    data[ipma + 18] += len(added)
    _insert(data, end, bytes(0x81 + count + i for i in range(len(added))), b"meta", b"iprp", b"ipma")
    _insert(data, at, b"".join(added), b"meta", b"iprp", b"ipco")
    return bytes(data)


def with_track_properties(file, *added):
    """The first track's sample entry gets these boxes."""
    data, entry = bytearray(file), file.index(b"stsd", file.index(b"moov")) + 12
    end = entry + _number(data, entry)
    _add(data, entry, sum(map(len, added)))
    _insert(data, end, b"".join(added), b"moov", b"trak", b"mdia", b"minf", b"stbl", b"stsd")
    return bytes(data)


def _insert(data, at, new, *parents):
    """Makes the boxes around it longer, and moves the offsets of what comes after."""
    start = 0
    for name in parents:
        start = data.index(name, start)
        _add(data, start - 4, len(new))
    for offset in _offsets(data) if at < data.index(b"mdat") else ():
        _add(data, offset, len(new))
    data[at:at] = new


def _offsets(data):
    headers = bytes(data[: data.index(b"mdat")])
    if (at := headers.find(b"iloc")) > 0:
        version, has_base, items, at = data[at + 4], data[at + 9] >> 4, data[at + 11], at + 12
        for _ in range(items):  # each of one extent, with numbers of 32 bits
            at += 4 + 2 * version
            yield at if has_base else at + 2
            at += has_base + 10
    at = 0
    while (at := headers.find(b"stco", at + 1)) > 0:
        yield from range(at + 12, at + 12 + 4 * _number(data, at + 8), 4)


def _number(data, at):
    return int.from_bytes(data[at : at + 4])


def _add(data, at, amount):
    data[at : at + 4] = (_number(data, at) + amount).to_bytes(4)
