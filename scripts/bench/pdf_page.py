"""The time from a PDF's bytes to the pixels of its last page, for a file of one page and for one of a thousand.

python -m scripts.bench.pdf_page [FILE.pdf ...]

Each run opens the file anew, as a request does, except in the last column, where it stays open as in a batch. The
process that renders has already started. A file that is named is compared with a copy of its own last page.
"""

import argparse
import io
import random
import statistics
import time
from pathlib import Path

import pypdfium2

from engine.checkpoint.spec import VisionSpec
from engine.media.documents import Document, open_document

# Only the sizes of patches and the limits on pixels matter here. They are Qwen2-VL's.
_SPEC = VisionSpec(0, 0, 0, 0, "", 0, 14, 2, 2, min_pixels=56 * 56, max_pixels=16384 * 28 * 28)


def book(count: int) -> bytes:
    """Letter pages of 50 lines each. The page tree is flat, so that the last page is the slowest to find."""
    words = [word for word in (argparse.__doc__ or "").split() if word.isalpha()]
    kids = " ".join(f"{4 + 2 * index} 0 R" for index in range(count))
    objects = [
        "<< /Type /Catalog /Pages 2 0 R >>",
        f"<< /Type /Pages /Count {count} /Kids [{kids}] /MediaBox [0 0 612 792] >>",
        "<< /Type /Font /Subtype /Type1 /BaseFont /Times-Roman >>",
    ]
    for index in range(count):
        chance = random.Random(index)
        lines = " ".join(f"({' '.join(chance.choices(words, k=14))}) '" for _ in range(50))
        text = f"BT /F 11 Tf 13 TL 72 730 Td {lines} ET"
        objects += [
            f"<< /Type /Page /Parent 2 0 R /Contents {5 + 2 * index} 0 R /Resources << /Font << /F 3 0 R >> >> >>",
            f"<< /Length {len(text)} >>\nstream\n{text}\nendstream",
        ]
    body = "".join(f"{number} 0 obj\n{value}\nendobj\n" for number, value in enumerate(objects, 1))
    # PDFium compresses the pages and writes the cross-reference table.
    return _saved(pypdfium2.PdfDocument(f"%PDF-1.7\n{body}trailer\n<< /Root 1 0 R >>\n%%EOF\n".encode()))


def last_page_alone(data: bytes) -> bytes:
    whole, alone = pypdfium2.PdfDocument(data), pypdfium2.PdfDocument.new()
    alone.import_pages(whole, [len(whole) - 1])
    return _saved(alone)


def _saved(pdf: pypdfium2.PdfDocument) -> bytes:
    pdf.save(out := io.BytesIO())
    return out.getvalue()


def read_last_page(file: bytes | Document) -> tuple[float, str]:
    """Returns the milliseconds that it took, and the key of the pixels."""
    started = time.perf_counter()
    document = file if isinstance(file, Document) else open_document(file, "the benchmark")
    [image] = document.page(document.num_pages, _SPEC).decode()
    return 1000 * (time.perf_counter() - started), image.key


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("files", nargs="*", type=Path, help="PDFs to measure in place of the generated one")
    parser.add_argument("--runs", type=int, default=21)
    args = parser.parse_args()
    print("| File | Pages | MB | The page alone, ms | From the whole file, ms | Ratio | From the open file, ms |")
    print("| --- " * 7 + "|")
    for name, whole in [(path.name, path.read_bytes()) for path in args.files] or [("generated", book(1000))]:
        pair = last_page_alone(whole), whole
        if len({read_last_page(data)[1] for data in pair}) > 1:
            raise SystemExit(f"The copy of the last page of {name} looks different, so the times cannot be compared.")
        opened = open_document(whole, name)
        runs = [[read_last_page(file)[0] for file in (*pair, opened)] for _ in range(args.runs)]
        short, long, kept = map(statistics.median, zip(*runs, strict=True))
        times = f"{short:.1f} | {long:.1f} | {long / short:.2f} | {kept:.1f}"
        print(f"| {name} | {opened.num_pages} | {len(whole) / 1e6:.1f} | {times} |")


if __name__ == "__main__":
    main()
