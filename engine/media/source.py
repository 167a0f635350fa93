"""`MediaSource`: an image or a video that a chat names, and whose files are still to be fetched."""

from collections.abc import Sequence
from dataclasses import dataclass, field
from typing import Literal

from engine.checkpoint.spec import VisionSpec
from engine.media.base import Media, MediaPolicy, Sizing
from engine.media.images import ImageFile
from engine.media.video.frames import FrameList, Timing


@dataclass(frozen=True)
class MediaSource:
    """Sources that differ only in their place are equal, and are read once."""

    kind: Literal["image", "video", "frames"]  # a picture, a video file, or a video as a list of pictures
    urls: tuple[str, ...]
    where: str = field(compare=False)  # its place in the request, by which errors name it
    sizing: Sizing = field(default_factory=Sizing)
    timing: Timing = field(default_factory=Timing)

    def open(self, files: Sequence[bytes], spec: VisionSpec, policy: MediaPolicy) -> Media:
        """Reads the headers of the files that its URLs gave."""
        if self.kind == "image":
            return ImageFile(files[0], spec, self.where, self.sizing, policy)
        if self.kind == "frames":
            return FrameList(files, spec, self.where, self.sizing, self.timing, policy)
        from engine.media.video.file import VideoFile  # `scripts/gpu-check` runs on machines without PyAV

        return VideoFile(files[0], spec, self.where, self.sizing, self.timing, policy)
