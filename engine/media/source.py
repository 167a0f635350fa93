"""`MediaSource`: an image, a document or a video that a chat names, and whose files are still to be fetched."""

from collections.abc import Sequence
from dataclasses import dataclass, field
from typing import Literal

from engine.checkpoint.spec import VisionSpec
from engine.media.base import Media, MediaPolicy, Sizing
from engine.media.documents import Document
from engine.media.documents.pictures import Picture
from engine.media.documents.selection import PageRanges
from engine.media.images import ImageFile
from engine.media.video.frames import FrameList, Timing


@dataclass(frozen=True)
class MediaSource:
    """Sources that differ only in their place are equal, and are read once."""

    # A picture or a file of pages, which only its bytes tell apart; a video file; or a video as a list of pictures.
    kind: Literal["image", "video", "frames"]
    urls: tuple[str, ...]
    where: str = field(compare=False)  # its place in the request, by which errors name it
    sizing: Sizing = field(default_factory=Sizing)
    timing: Timing = field(default_factory=Timing)
    pages: PageRanges | None = None  # None is all of them
    dpi: float | None = None

    def count_pages(self, document: Document) -> int:
        return sum(map(len, document.select(self.pages)))

    def open_pages(self, document: Document, spec: VisionSpec) -> list[Media]:
        """The images that it stands for, given its file."""
        if isinstance(document, Picture) and self.pages is None:
            return [document.whole(spec, self.sizing)]
        numbers = [number for each in document.select(self.pages) for number in each]
        return document.pages(numbers, spec, self.sizing, self.dpi)

    def open(self, files: Sequence[bytes], spec: VisionSpec, policy: MediaPolicy) -> Media:
        """Reads the headers of the files that its URLs gave. A file that may have several pages needs `open_pages`."""
        if self.kind == "image":
            return ImageFile(files[0], spec, self.where, self.sizing, policy)
        if self.kind == "frames":
            return FrameList(files, spec, self.where, self.sizing, self.timing, policy)
        from engine.media.video.file import VideoFile  # `scripts/gpu-check` runs on machines without PyAV

        return VideoFile(files[0], spec, self.where, self.sizing, self.timing, policy)
