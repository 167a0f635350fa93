"""Small PDFs and TIFFs, written as their specifications say."""

import hashlib
import io
import zlib

import numpy as np
import PIL.TiffImagePlugin

HELVETICA = "<< /Type /Font /Subtype /Type1 /BaseFont /Helvetica >>"
_PADDING = bytes.fromhex("28BF4E5E4E758A4164004E56FFFA01082E2E00B6D0683E802F0CA9FE6453697A")  # of a password


def page(content="", entries="/MediaBox [0 0 112 56]"):
    return entries, content


def grey_page(level):
    return page(f"{level / 255:.5f} g 0 0 112 56 re f")


def pdf(*pages, catalog="", extra=(), password=None, packed=False):
    """The `extra` objects are numbered from 3. A stream is a pair of its entries and its content.

    `packed` puts the other objects in an object stream. With a `password`, which may be empty, the file is encrypted.
    """
    numbers = range(3 + len(extra), 3 + len(extra) + 2 * len(pages), 2)
    kids = " ".join(f"{number} 0 R" for number in numbers)
    objects = [f"<< /Type /Catalog /Pages 2 0 R {catalog} >>", f"<< /Type /Pages /Count {len(pages)} /Kids [{kids}] >>"]
    objects += extra
    for number, (entries, content) in zip(numbers, pages, strict=True):
        objects += [f"<< /Type /Page /Parent 2 0 R /Contents {number + 1} 0 R {entries} >>", ("", content)]
    key, trailer = (None, "") if password is None else _encryption(password)
    out, places, inside, index, body = bytearray(b"%PDF-1.7\n"), [(0, 0, 0)], 0, "", ""

    def write(number, value):
        places.append((1, len(out), 0))
        if isinstance(value, tuple):
            data = value[1].encode() if isinstance(value[1], str) else value[1]
            if key and "/XRef" not in value[0]:
                data = _rc4(hashlib.md5(key + number.to_bytes(5, "little")).digest()[:10], data)
            value = b"<< %b /Length %d >>\nstream\n%b\nendstream" % (value[0].encode(), len(data), data)
        out.extend(b"%d 0 obj\n%b\nendobj\n" % (number, value.encode() if isinstance(value, str) else value))

    for number, value in enumerate(objects, 1):
        if packed and isinstance(value, str):
            places.append((2, len(objects) + 1, inside))
            inside, index, body = inside + 1, f"{index}{number} {len(body)} ", f"{body}{value} "
        else:
            write(number, value)
    if packed:
        entries = f"/Type /ObjStm /N {inside} /First {len(index)} /Filter /FlateDecode"
        write(len(places), (entries, zlib.compress((index + body).encode())))
    start = len(out)
    table = b"".join(bytes([kind]) + at.to_bytes(4) + nth.to_bytes(2) for kind, at, nth in [*places, (1, start, 0)])
    write(len(places), (f"/Type /XRef /Size {len(places) + 1} /W [1 4 2] /Root 1 0 R {trailer}", table))
    return bytes(out + b"startxref\n%d\n%%%%EOF\n" % start)


def _encryption(password):
    """Revision 2 of the standard security handler, with nothing permitted."""
    owner, identifier, permissions = bytes(range(32)), bytes(16), -64
    padded = (password.encode() + _PADDING)[:32]
    key = hashlib.md5(padded + owner + permissions.to_bytes(4, "little", signed=True) + identifier).digest()[:5]
    handler = f"/Filter /Standard /V 1 /R 2 /P {permissions} /O <{owner.hex()}> /U <{_rc4(key, _PADDING).hex()}>"
    return key, f"/Encrypt << {handler} >> /ID [<{identifier.hex()}> <{identifier.hex()}>]"


def _rc4(key, data):
    state, j, out = list(range(256)), 0, bytearray()
    for i in range(256):
        j = (j + state[i] + key[i % len(key)]) % 256
        state[i], state[j] = state[j], state[i]
    j = 0
    for count, byte in enumerate(data, 1):
        j = (j + state[i := count % 256]) % 256
        state[i], state[j] = state[j], state[i]
        out.append(byte ^ state[(state[i] + state[j]) % 256])
    return bytes(out)


def scanned(*pictures):
    """A PDF whose pages are these RGB pictures, at one pixel a point."""
    images, pages = [], []
    for number, picture in enumerate(pictures, 3):
        width, height = picture.size
        entries = f"/Subtype /Image /Width {width} /Height {height} /ColorSpace /DeviceRGB /BitsPerComponent 8"
        images.append((entries, np.asarray(picture).tobytes()))
        entries = f"/MediaBox [0 0 {width} {height}] /Resources << /XObject << /I {number} 0 R >> >>"
        pages.append(page(f"{width} 0 0 {height} 0 0 cm /I Do", entries))
    return pdf(*pages, extra=images)


def slow_pdf():
    """Its first page is plain. Its second paints a large page over and over, which would take minutes."""
    entries = "/MediaBox [0 0 1000 1000] /Resources << /ExtGState << /T << /ca 0.5 /BM /Hue >> >> >>"
    return pdf(grey_page(7), page("/T gs " + "0 0 1000 1000 re f " * 20_000, entries))


def tiff(*pages, **shared):
    """Each page is a picture, or a pair of one and its own options for Pillow."""
    with PIL.TiffImagePlugin.AppendingTiffWriter(out := io.BytesIO()) as writer:
        for each in pages:
            picture, options = each if isinstance(each, tuple) else (each, {})
            picture.save(writer, "TIFF", **shared | options)
            writer.newFrame()
        return out.getvalue()
