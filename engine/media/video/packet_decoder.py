"""Decodes packets to frames, within a bound on memory and without stopping at a damaged packet."""

from collections.abc import Iterator

import av
from av.video.codeccontext import VideoCodecContext

_WEBM_ALPHA = (1).to_bytes(8)  # the kind of addition to a block that holds its opacity
# This many frames of opacity may wait for their colours, which never come if they were lost.
_MAX_WAITING = 8


class PacketDecoder:
    """A codec that is held to a number of pixels, and that notes which packets it fails on."""

    def __init__(self, codec: VideoCodecContext, max_pixels: int) -> None:
        self.codec = codec
        self.failed: list[int] = []
        codec.thread_count = 1
        codec.options = {"max_pixels": str(min(max_pixels, 2**31 - 1))}  # in case a frame's header was misread

    def decode(self, packet: av.Packet, number: int) -> list[av.VideoFrame]:
        packet.pts = number  # which the codec passes on to the packet's frame
        try:
            try:
                return self.codec.decode(packet)
            except av.BlockingIOError:  # an earlier error left its packet waiting, and PyAV cannot draw that out
                self.codec.flush_buffers()
                return self.codec.decode(packet)
        except av.FFmpegError:
            self.failed.append(number)
            return []

    def drain(self) -> list[av.VideoFrame]:
        try:
            return self.codec.decode(None)
        except av.FFmpegError:
            return []
        finally:
            self.codec.flush_buffers()


class AlphaDecoder:
    """Opacity that is coded as a second video: a track of its own in AVIF and HEIF, and beside each packet in WebM.

    libvpx would decode both parts of a WebM at once, but it cannot be held to a number of pixels.
    """

    def __init__(self, decoder: PacketDecoder | None, track: Iterator[av.Packet] | None = None) -> None:
        self._decoder, self._track, self._running = decoder, track, False
        self._waiting: dict[int | None, av.VideoFrame] = {}

    def follow(self, colours: av.Packet | None, number: int) -> None:
        """Call this for every packet of the colours, with None for one that is skipped."""
        if self._decoder is None:
            return
        packet = next(self._track, None) if self._track else _addition(colours)
        if colours is None:
            frames = self._decoder.drain() if self._running else []
        else:
            frames = [] if packet is None else self._decoder.decode(packet, number)
        self._running = colours is not None
        self._waiting = dict(list(self._waiting.items())[-_MAX_WAITING:]) | {frame.pts: frame for frame in frames}

    def take(self, number: int) -> av.VideoFrame | None:
        return self._waiting.pop(number, None)


def _addition(packet: av.Packet | None) -> av.Packet | None:
    if packet is None or not packet.has_sidedata("matroska_block_additional"):
        return None
    data = bytes(packet.get_sidedata("matroska_block_additional"))
    if len(data) <= 8 or data[:8] != _WEBM_ALPHA:
        return None
    opacity = av.Packet(len(data) - 8)  # FFmpeg allocates this one, with the padding that its decoders read into
    opacity.update(data[8:])
    return opacity
