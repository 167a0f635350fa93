import hashlib
import subprocess
import sys
from concurrent.futures import ThreadPoolExecutor

import numpy as np
import PIL.Image
import psutil
import pytest

from engine.errors import RequestError
from engine.media.base import MediaPolicy, Sizing
from engine.media.documents import open_document, pdfium_pool
from engine.media.documents.selection import parse_pages
from engine.media.images import ImageFile
from tests.support.chats import noise, saved
from tests.support.documents import HELVETICA, grey_page, page, pdf, scanned, slow_pdf, tiff
from tests.support.http import wait_for

RED, WHITE = [255, 0, 0], [255, 255, 255]
GREYS = pdf(*map(grey_page, range(40)))
PICTURES = [noise(56, 84, seed=1), noise(112, 56, seed=2), noise(84, 84, seed=3)]


@pytest.fixture
def read(spec):
    def read(data, number=1, dpi=72, sizing=None, **policy):
        item = open_document(data, "here", MediaPolicy(**policy)).page(number, spec.vision, sizing, dpi)
        return item.describe(), item.decode()[0].pixels

    return read


@pytest.fixture
def one_process(monkeypatch):
    """A pool of its own. Returns a function that gives its idle process."""
    pool = pdfium_pool.Pool(1)
    monkeypatch.setattr("engine.media.documents.pdf.pool", lambda most: pool)
    yield lambda: pool._idle[0]
    pool.close()


def red_box(pixels):
    rows, columns = np.nonzero((pixels == RED).all(-1))
    return columns.min(), rows.min(), columns.max() + 1, rows.max() + 1


def test_a_letter_page_has_150_dpi_unless_another_is_asked_for(read):
    letter = pdf(page("", "/MediaBox [0 0 612 792]"))
    entry, pixels = read(letter, dpi=None)
    sizes = {"width": 1275, "height": 1650, "processed_width": 1288, "processed_height": 1652, "tokens": 46 * 59}
    assert entry == {"type": "image", **sizes, "page": 1, "page_count": 1, "page_width": 612, "page_height": 792}
    assert pixels.shape == (1652, 1288, 3)
    assert (pixels == 255).all()
    assert not pixels.flags.writeable
    assert read(letter, dpi=36)[0]["width"] == 306


@pytest.mark.parametrize(
    ("entries", "size", "box"),
    [
        ("", (168, 112), (28, 74, 48, 84)),
        ("/Rotate 90", (112, 168), (28, 28, 38, 48)),
        ("/Rotate 180", (168, 112), (120, 28, 140, 38)),
        ("/Rotate -90", (112, 168), (74, 120, 84, 140)),
        ("/CropBox [28 28 140 84]", (112, 56), (0, 46, 20, 56)),
        ("/CropBox [140 84 28 28] /Rotate 90", (56, 112), (0, 0, 10, 20)),
        ("/CropBox [28 28 999 999]", (140, 84), (0, 74, 20, 84)),
        ("/UserUnit 2", (336, 224), (56, 148, 96, 168)),
        ("/UserUnit 3 0 R", (84, 56), (14, 37, 24, 42)),
    ],
)
@pytest.mark.parametrize("options", [{}, {"packed": True}, {"packed": True, "password": ""}], ids=str)
def test_a_page_is_cropped_turned_and_scaled_as_in_a_viewer(read, entries, size, box, options):
    drawn = page("1 0 0 rg 28 28 20 10 re f", f"/MediaBox [0 0 168 112] {entries}")
    entry, pixels = read(pdf(drawn, extra=["0.5"], **options))
    assert (entry["page_width"], entry["page_height"]) == pixels.shape[1::-1] == size
    assert red_box(pixels) == box


def test_annotations_show_unless_they_are_hidden(read):
    square = "<< /Subtype /Square /Rect [{} 10 {} 30] /F {} /AP << /N 3 0 R >> >>".format
    appearance = ("/Subtype /Form /BBox [0 0 1 1]", "1 0 0 rg 0 0 1 1 re f")
    annotated = page("", f"/MediaBox [0 0 112 56] /Annots [{square(10, 30, 0)} {square(60, 80, 2)}]")
    assert red_box(read(pdf(annotated, extra=[appearance]))[1]) == (10, 26, 30, 46)


@pytest.mark.parametrize("xfa", ["", "/XFA 4 0 R"])
def test_a_filled_field_shows_its_value_on_plain_white(read, xfa):
    def form(value):
        field = f"<< /Type /Annot /Subtype /Widget /FT /Tx /T (a) /V ({value}) /Rect [0 0 112 56] /F 4 >>"
        fields = f"/Fields [3 0 R] /DA (/F 40 Tf 1 0 0 rg) /DR << /Font << /F {HELVETICA} >> >> /NeedAppearances true"
        filled = page("", "/MediaBox [0 0 112 56] /Annots [3 0 R]")
        return read(pdf(filled, catalog=f"/AcroForm << {fields} {xfa} >>", extra=[field, ("", "<xdp/>")]))[1]

    assert (form("") == WHITE).all()
    assert red_box(form("HHH"))[2] > 2 * red_box(form("H"))[2]


def test_a_huge_page_is_rendered_straight_at_the_limit(read):
    huge = pdf(page("1 0 0 rg 0 0 7200 14400 re f", "/MediaBox [0 0 14400 14400] /UserUnit 75000"))
    entry, pixels = read(huge, dpi=2400, sizing=Sizing(max_pixels=113 * 113))
    assert entry["page_width"] == 14400 * 75000
    assert red_box(pixels) == (0, 0, 56, 112)


@pytest.mark.parametrize(
    "data", [b"\xef\xbb\xbf\r\n" + GREYS, GREYS + bytes(5000), GREYS + b"<html></html>", GREYS[:-6]], ids=range(4)
)
def test_what_surrounds_a_pdf_does_not_matter(read, data):
    assert (read(data, 31)[1] == 30).all()


def test_a_picture_that_mentions_a_pdf_is_a_picture(read):
    assert read(saved(PICTURES[0], "JPEG", comment=b"%PDF-1.7"))[0]["width"] == 56


REFUSED = {
    "PDF at here is encrypted and needs a password": pdf(page(), password="secret"),
    "PDF at here is an XFA form": pdf(
        page(), catalog="/NeedsRendering true /AcroForm << /Fields [] /XFA 3 0 R >>", extra=[("", "<xdp/>")]
    ),
    "PDF at here is damaged: it is cut off": GREYS[: len(GREYS) // 2],
    "PDF at here is damaged, and cannot be opened": b"%PDF-1.7\nnothing\n%%EOF",
    "PDF at here is damaged, or has no pages": pdf(),
    "Page 1 of the PDF at here is damaged": pdf(page()).replace(b"[3 0 R]", b"[9 0 R]"),
    "Page 1 of the PDF at here is 9000x9; a side": pdf(page("", "/MediaBox [0 0 9000 9]")),
    "TIFF at here is damaged or cut off": tiff(*PICTURES)[:9],
    "not a picture in any of these formats: .*, nor is it a PDF": b"PK\3\4",
}


@pytest.mark.parametrize("message", REFUSED)
def test_a_refusal_names_the_cause(read, message):
    with pytest.raises(RequestError, match=message) as refusal:
        read(REFUSED[message])
    assert refusal.value.param == "here"


@pytest.mark.parametrize(
    ("text", "numbers"), [("1-3,7", [1, 2, 3, 7]), (" 9 , 2 - 3", [9, 2, 3]), ("39-", [39, 40]), ("40-40", [40])]
)
def test_pages_are_picked_as_in_a_print_dialog(text, numbers):
    assert [n for each in open_document(GREYS, "here").select(parse_pages(text)) for n in each] == numbers


@pytest.mark.parametrize(
    "text",
    ["", "0", "3-1", "-1", "1,,2", "1.5", "all", "1-0", "41", "41-", "39-41", "1," * 9999 + "1"],
    ids=lambda text: text[:9],
)
def test_a_wrong_choice_of_pages_is_refused(text):
    with pytest.raises(ValueError, match=r"[Pp]ages"):
        open_document(GREYS, "here").select(parse_pages(text))


@pytest.mark.parametrize("kind", ["pdf", "tiff"])
def test_threads_share_a_document_that_is_hashed_once(spec, monkeypatch, kind):
    data = GREYS if kind == "pdf" else tiff(*(PIL.Image.new("L", (56, 56), level) for level in range(40)))
    hashed, sha256 = [], hashlib.sha256
    monkeypatch.setattr(hashlib, "sha256", lambda given: hashed.append(len(given)) or sha256(given))
    document = open_document(data, "here")
    with ThreadPoolExecutor(4) as threads:
        pages = list(threads.map(lambda number: document.page(number, spec.vision), range(1, 41)))
        levels = list(threads.map(lambda item: np.unique(item.decode()[0].pixels).tolist(), pages))
    assert levels == [[level] for level in range(40)]
    assert hashed.count(len(data)) == 1
    assert len({item.identity for item in pages}) == 40


def test_a_process_keeps_only_files_that_are_in_use(spec, one_process):
    documents = [open_document(pdf(grey_page(level)), "here") for level in range(12)]
    assert 1 < len(one_process().files) < 12
    assert [each.page(1, spec.vision).decode()[0].pixels[0, 0, 0] for each in documents] == list(range(12))
    del documents
    assert not one_process().files


def test_a_page_past_a_limit_ends_its_process_and_the_next_page_is_read(spec, read, one_process):
    document = open_document(slow_pdf(), "here", MediaPolicy(max_render_seconds=0.5))
    first = one_process()._usage
    with pytest.raises(RequestError, match=r"Page 2 of the PDF at here .* 0.5 seconds \(--max-render-seconds\)"):
        document.page(2, spec.vision).decode()
    assert not first.is_running()
    assert (document.page(1, spec.vision).decode()[0].pixels == 7).all()
    with pytest.raises(RequestError, match=r"Page 1 .* \(--max-render-bytes\)"):
        read(pdf(page("q 0 0 1 1 re f Q " * 500_000)), max_render_bytes=64 * 2**20)


def test_a_lost_process_is_blamed_on_a_file_only_if_a_new_one_is_lost_too(spec, one_process, monkeypatch):
    document = open_document(slow_pdf(), "here")
    one_process()._usage.kill()
    assert (document.page(1, spec.vision).decode()[0].pixels == 7).all()
    slow = document.page(2, spec.vision)
    monkeypatch.setattr(pdfium_pool._Process, "_watch", lambda self, *_: self._usage.kill())
    with pytest.raises(RequestError, match="Page 2 of the PDF at here crashed the renderer"):
        slow.decode()


def test_pages_wait_for_each_other_where_only_one_process_is_allowed(spec):
    document = open_document(GREYS, "here", MediaPolicy(max_render_processes=1))
    with ThreadPoolExecutor(4) as threads:
        list(threads.map(lambda number: document.page(number, spec.vision).decode(), range(1, 21)))
    assert len(document.renderers._idle) == 1
    document.renderers.close()


def test_an_abandoned_page_stops(spec, one_process):
    slow = open_document(slow_pdf(), "here").page(2, spec.vision)
    slow.abandon()
    with pytest.raises(RequestError, match="no longer wanted"):
        slow.decode()


_PARENT = """
import os, signal, sys
from engine.media.documents import open_document, pdfium_pool
def die(process, *_):
    print(process._usage.pid, flush=True)
    os.kill(os.getpid(), signal.SIGKILL)
document = open_document(sys.stdin.buffer.read(), "here")
pdfium_pool._Process._watch = die
pdfium_pool.pool().call(document, "render", 2, 2000, 2000)
"""


def test_a_busy_process_ends_with_its_parent():
    with subprocess.Popen([sys.executable, "-c", _PARENT], stdin=subprocess.PIPE, stdout=subprocess.PIPE) as parent:
        parent.stdin.write(slow_pdf())
        parent.stdin.close()
        pid = int(parent.stdout.readline())

    def has_ended():
        try:
            return psutil.Process(pid).status() == psutil.STATUS_ZOMBIE
        except psutil.NoSuchProcess:
            return True

    wait_for(has_ended, 10, every=0.01)


@pytest.mark.parametrize("options", [{}, {"compression": "tiff_lzw"}, {"big_tiff": True}], ids=str)
def test_a_tiff_gives_all_its_pages_but_no_thumbnail_or_mask(read, options):
    small = noise(8, 8), {"compression": "raw"}  # with compression, Pillow would not write tag 255
    thumbnail, older, mask = ((small[0], small[1] | {"tiffinfo": tags}) for tags in ({254: 1}, {255: 2}, {254: 4}))
    data = tiff(thumbnail, PICTURES[0], older, (PICTURES[1], {"tiffinfo": {254: 2}}), mask, PICTURES[2], **options)
    assert open_document(data, "here").num_pages == 3
    for number, picture in enumerate(PICTURES, 1):
        entry, pixels = read(data, number, dpi=None)
        assert (entry["page"], entry["page_count"]) == (number, 3)
        assert np.array_equal(pixels, picture)


def test_each_page_of_a_tiff_has_its_own_turn_and_byte_order_does_not_matter(read):
    turned = tiff(PICTURES[0], (PICTURES[1], {"tiffinfo": {274: 6}}))
    assert np.array_equal(read(turned, 2)[1], np.rot90(PICTURES[1], -1))
    big_endian = tiff(*(PIL.Image.new("I;16B", (56, 56), level * 257) for level in (1, 2)))
    assert big_endian.startswith(b"MM")
    assert (read(big_endian, 2)[1] == 2).all()


def test_a_tiff_that_is_cut_off_loses_no_page_silently(read):
    data = tiff(*PICTURES, compression="tiff_lzw")[:-9000]
    assert np.array_equal(read(data, 2, dpi=None)[1], PICTURES[1])
    with pytest.raises(RequestError, match="Page 3 of the TIFF at here is missing"):
        read(data, 3)


@pytest.mark.parametrize(
    ("options", "dpi", "processed"),
    [
        ({"dpi": (200, 100)}, None, (224, 224)),
        ({"dpi": (200, 100)}, 100, (112, 112)),
        ({"dpi": (200, 100), "tiffinfo": {274: 6}}, None, (224, 224)),
        ({"dpi": (100, 100)}, 300, (224, 112)),
        ({"resolution": 100, "resolution_unit": 3}, 127, (112, 56)),
        ({"resolution": 100, "resolution_unit": 1}, 50, (224, 112)),
        ({"dpi": (300, 1)}, None, (224, 112)),
        ({"dpi": (0, 0)}, 50, (224, 112)),
    ],
)
def test_a_fax_has_its_true_shape_and_dpi_only_reduces(read, options, dpi, processed):
    entry, pixels = read(tiff((PIL.Image.new("1", (224, 112)), options), compression="group4"), dpi=dpi)
    assert pixels.shape[1::-1] == processed
    assert {entry["width"], entry["height"]} == {224, 112}


def test_an_ordinary_picture_is_one_page(spec, read):
    data = saved(noise(100, 60), "PNG")
    entry, pixels = read(data)
    assert entry["page"] == 1
    assert np.array_equal(pixels, ImageFile(data, spec.vision, "here").decode()[0].pixels)
    with pytest.raises(RequestError, match="has no page 2"):
        read(data, 2)


def test_a_scan_at_its_own_resolution_keeps_every_pixel(read):
    assert np.array_equal(read(scanned(*PICTURES), 2)[1], PICTURES[1])


def test_the_local_engine_reads_every_page(engine):
    def spans(data):
        return [span.image.pixels for span in engine.request([{"role": "user", "content": [data, "Read."]}]).spans]

    np.testing.assert_equal(spans(tiff(*PICTURES)), list(map(np.asarray, PICTURES)))
    assert [pixels.max() for pixels in spans(pdf(grey_page(3), grey_page(5)))] == [3, 5]
