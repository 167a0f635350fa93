"""A program that opens, measures and renders PDFs for `pdfium_pool`. It imports little, so that it starts quickly.

Its argument is a socket's descriptor. A call is a line of JSON, followed by the file if that is not yet open here. A
reply is the length of its JSON in 8 bytes, the JSON, and any pixels.
"""

import ctypes
import io
import json
import logging
import os
import re
import resource
import socket
import sys
import threading
import zlib
from contextlib import suppress
from typing import Any, NamedTuple

import pypdfium2 as pdfium
import pypdfium2.raw as raw

_USER_UNIT = re.compile(rb"/UserUnit(?!\s+1(?:\.0*)?\s*[/>])")  # other than 1, which is the default
_OBJECT_STREAM = re.compile(rb"/ObjStm\b.{0,1024}?stream\r?\n", re.DOTALL)
_REFERENCE_OR_NUMBER = re.compile(rb"/UserUnit (?:(\d+) 0 R|(\d*\.?\d+))")
_PROBLEMS = {
    raw.FPDF_ERR_PASSWORD: "is encrypted and needs a password; send a copy that has none",
    raw.FPDF_ERR_SECURITY: "is encrypted with a certificate or with rights management; send a copy that is not",
}


class Refusal(Exception):
    """Completes the sentence "The PDF at ... "."""


class File(NamedTuple):
    data: bytes
    pdf: pdfium.PdfDocument


def open_file(data: bytes) -> File:
    # Not through the helper class, which would blame a file without pages for the last file's error.
    if not (handle := raw.FPDF_LoadMemDocument64(data, len(data), None)):
        raise Refusal(_PROBLEMS.get(raw.FPDF_GetLastError(), "is damaged, and cannot be opened"))
    pdf = pdfium.PdfDocument(handle)
    if pdf.get_formtype() == raw.FORMTYPE_XFA_FULL:
        pdf.close()
        raise Refusal("is an XFA form, whose pages only Adobe's viewer can lay out; print it to a PDF from there")
    pdf.init_forms()  # before any page is loaded
    return File(data, pdf)


def survey(file: File) -> tuple[int, bool]:
    """Returns the number of pages, and whether any of them may have a UserUnit."""
    if not (count := len(file.pdf)):
        raise Refusal("is damaged, or has no pages")
    return count, _may_have_user_units(file.data)


def _may_have_user_units(data: bytes) -> bool:
    for match in _OBJECT_STREAM.finditer(data):
        try:
            objects = zlib.decompress(data[match.end() : data.find(b"endstream", match.end())])
        except zlib.error:  # it is encrypted, or is packed in another way
            return True
        if _USER_UNIT.search(objects):
            return True
    return bool(_USER_UNIT.search(data))


def measure(file: File, numbers: list[int], user_units: bool) -> list[tuple[float, float] | None]:
    """Returns each page's size in points, after its crop box and its rotation, or None if the page is damaged."""
    sizes: list[tuple[float, float] | None] = []
    for number in numbers:
        try:
            width, height = file.pdf.get_page_size(number - 1)
        except pdfium.PdfiumError:
            sizes.append(None)
        else:
            unit = _user_unit(file.pdf, number) if user_units else 1
            sizes.append((width * unit, height * unit))
    return sizes


def _user_unit(pdf: pdfium.PdfDocument, number: int) -> float:
    """PDFium neither applies nor reports it. But it writes it out in plain text when it saves a copy of the page."""
    with pdfium.PdfDocument.new() as copy:
        try:
            copy.import_pages(pdf, [number - 1])
            copy.save(saved := io.BytesIO())
        except pdfium.PdfiumError:
            return 1
    if not (match := _REFERENCE_OR_NUMBER.search(saved.getvalue())):
        return 1
    target = match[1] and re.search(rb"\n%b 0 obj\s+(\d*\.?\d+)" % match[1], saved.getvalue())
    return float(target[1] if target else match[2] or 1) or 1


def render(file: File, number: int, width: int, height: int) -> bytearray:
    """Returns rows of RGB pixels. The page fills them exactly, as a picture does that is resized to whole tokens."""
    pixels = bytearray(b"\xff") * (3 * width * height)
    buffer = (ctypes.c_ubyte * len(pixels)).from_buffer(pixels)
    try:
        page = file.pdf[number - 1]
    except pdfium.PdfiumError:
        raise Refusal("is damaged") from None
    if not (bitmap := raw.FPDFBitmap_CreateEx(width, height, raw.FPDFBitmap_BGR, buffer, 3 * width)):
        raise Refusal(f"cannot be rendered at {width}x{height} pixels; ask for fewer")
    placed = bitmap, page, 0, 0, width, height, 0, raw.FPDF_ANNOT | raw.FPDF_REVERSE_BYTE_ORDER
    raw.FPDF_RenderPageBitmap(*placed)
    if file.pdf.formenv:
        raw.FPDF_FFLDraw(file.pdf.formenv, *placed)
    raw.FPDFBitmap_Destroy(bitmap)
    page.close()
    return pixels


def serve(link: socket.socket) -> None:
    files: dict[int, File] = {}
    link.sendall(b"\n")
    for line in (incoming := link.makefile("rb")):
        message = json.loads(line)
        for key in files.keys() - message["keep"]:
            files.pop(key).pdf.close()
        try:
            if message["new_bytes"]:
                files[message["file"]] = open_file(incoming.read(message["new_bytes"]))
            _reply(link, "value", _call(files[message["file"]], *message["call"]))
        except Refusal as refusal:
            _reply(link, "problem", str(refusal))


def _call(file: File, name: str, *arguments: Any) -> Any:
    functions: dict[str, Any] = {"survey": survey, "measure": measure, "render": render}
    return functions[name](file, *arguments)


def _reply(link: socket.socket, name: str, result: Any) -> None:
    is_pixels = isinstance(result, bytearray)
    text = json.dumps({name: None if is_pixels else result}).encode()
    link.sendall(len(text).to_bytes(8) + text)
    if is_pixels:
        link.sendall(result)


def _end_with_parent() -> None:
    """This works even while PDFium hangs, since a call into it releases the interpreter's lock."""
    os.read(sys.stdin.fileno(), 1)
    os._exit(0)


if __name__ == "__main__":
    resource.setrlimit(resource.RLIMIT_CORE, (0, 0))
    logging.disable(logging.WARNING)  # pypdfium2 warns of each form that has an XFA version too
    threading.Thread(target=_end_with_parent, daemon=True).start()
    with suppress(ConnectionError):  # the parent has ended
        serve(socket.socket(fileno=int(sys.argv[1])))
    os._exit(0)  # closing each file in turn would only take time
