"""The sizes that a video's frames give in their own headers, read without decoding a picture.

A container gives one size, but a recording of a call or of a screen changes its size as it goes.
"""

from contextlib import suppress
from typing import cast

import av
from av.bitstream import BitStreamFilterContext
from av.video.codeccontext import VideoCodecContext
from av.video.stream import VideoStream

from engine.media.base import Size

_FILTERS = {"h264": "h264_mp4toannexb", "hevc": "hevc_mp4toannexb", "vp9": "vp9_superframe_split"}
_FIXED = ("ffv1", "gif")  # these take their size from the container
_AT_ANY_FRAME = ("vp9", "av1")  # the others change size only at a key frame
# This bounds growth between key frames. Those headers have no signature, so damage can read as a huge size.
_MAX_VP9_GROWTH = 4


class FrameSizes:
    def __init__(self, stream: VideoStream) -> None:
        self._name = stream.codec_context.codec.canonical_name
        self._codec = cast(VideoCodecContext, av.CodecContext.create(stream.codec_context.name, "r"))
        self._codec.thread_count, self._codec.skip_frame = 1, "ALL"
        self._filter, self._last = None, (0, 0)
        if self._name not in _FILTERS:
            self._codec.extradata = stream.codec_context.extradata
            return
        with suppress(av.FFmpegError):
            self._filter = BitStreamFilterContext(_FILTERS[self._name], stream)

    def of(self, packet: av.Packet) -> list[Size]:
        """Give this every packet in order. It may use the packet up. A damaged header gives no size."""
        if self._name in _FIXED:
            return []
        may_change, sizes = packet.is_keyframe or self._name in _AT_ANY_FRAME, []
        with suppress(av.FFmpegError):
            for part in self._filter.filter(packet) if self._filter else [packet]:
                if may_change and all(size := self._read(part)):
                    sizes.append(size)
                    self._last = size
        return sizes

    def _read(self, packet: av.Packet) -> Size:
        if self._name == "vp9":  # FFmpeg's parser does not read its size
            return _vp9_size(bytes(memoryview(packet)[:16]), self._last)
        if self._name == "mjpeg":  # its decoder stops at the header when it skips a frame, and its parser reads no size
            self._codec.decode(packet)
        else:
            self._codec.parse(bytes(packet))
            # A parser fills in only what is unknown, and may not read a frame's header until it is flushed.
            self._codec.width = self._codec.height = 0
            self._codec.parse(None)
        return self._codec.width, self._codec.height


class _Bits:
    def __init__(self, data: bytes) -> None:
        self._value, self._left = int.from_bytes(data.ljust(16, b"\0")), 128

    def take(self, count: int = 1) -> int:
        self._left -= count
        return self._value >> self._left & (2**count - 1)


def _vp9_size(header: bytes, last: Size) -> Size:
    """Follows section 6.2 of the VP9 specification. Returns zeros if the frame takes its size from an earlier one."""
    bits = _Bits(header)
    marker, profile = bits.take(2), bits.take() + 2 * bits.take()
    bits.take(profile == 3)
    if marker != 2 or bits.take():  # an earlier frame is shown again
        return 0, 0
    key, shown, resilient = not bits.take(), bits.take(), bits.take()
    intra = key or (not shown and bits.take())
    bits.take(0 if key or resilient else 2)
    if not intra:
        bits.take(8 + 3 * 4)  # which references it refreshes, and which it uses
        if bits.take(3):
            return 0, 0
        width, height = bits.take(16) + 1, bits.take(16) + 1
        return (width, height) if width <= _MAX_VP9_GROWTH * last[0] and height <= _MAX_VP9_GROWTH * last[1] else (0, 0)
    if bits.take(24) != 0x498342:
        return 0, 0
    if key or profile:
        bits.take(profile >= 2)  # the bit depth
        is_rgb = bits.take(3) == 7
        bits.take(profile % 2 if is_rgb else 1 + 3 * (profile % 2))  # the range and the subsampling
    bits.take(0 if key else 8)
    return bits.take(16) + 1, bits.take(16) + 1
