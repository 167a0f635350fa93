"""Files that have pages: PDFs, TIFFs, and ordinary pictures as files of one page."""

from engine.media.base import MediaPolicy
from engine.media.documents.document import Document
from engine.media.documents.pdf import Pdf, is_pdf
from engine.media.documents.pictures import Picture
from engine.media.documents.tiff import Tiff, is_tiff

__all__ = ["Document", "open_document"]


def open_document(data: bytes, name: str, policy: MediaPolicy | None = None) -> Document:
    """Tells the format from the bytes, and counts the pages. Errors call the file by `name`. This may block."""
    kind = Tiff if is_tiff(data) else Pdf if is_pdf(data) else Picture
    return kind(data, name, policy or MediaPolicy())
