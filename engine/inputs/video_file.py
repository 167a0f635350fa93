"""Reading a video file with FFmpeg, which is given the bytes and may open nothing else."""

import io
import math
from bisect import bisect_left, bisect_right
from collections.abc import Generator, Iterator
from contextlib import closing, contextmanager
from typing import NamedTuple

import av
import numpy as np
import PIL.Image
from av.container import InputContainer
from av.stream import Discard, Disposition
from av.video.stream import VideoStream
from numpy.typing import NDArray
from PIL.Image import Transpose

from engine.checkpoint.spec import VisionSpec
from engine.errors import RequestError
from engine.inputs import containers
from engine.inputs.images import as_seen, resized, turned
from engine.inputs.media import MediaPolicy, Sizing
from engine.inputs.video import Timing, Video

CODECS = ("h264", "hevc", "vp8", "vp9", "av1", "mpeg4", "mpeg2video", "mjpeg", "prores", "ffv1", "gif")
_OPTIONS = {
    "protocol_whitelist": "none",
    # Opening would decode frames, before any limit is checked. This codec has to give the size, and reads only headers.
    "codec_whitelist": "mpeg4",
}
_MAX_FRAME_RATE = 240  # times `max_video_seconds`, this bounds the frames in a file
_MAX_INDEX_RATE = 1200  # likewise the entries of an MP4's index, over all its tracks
_BYTES_PER_PIXEL = 64  # H.264 and HEVC keep up to 16 frames, here of 10 bits; then come the copies in RGB
_PADDING = 320  # on each side: codecs work in whole blocks, and FFmpeg counts their scratch space as pictures
_TURNS = {  # by the signs of a display matrix's a, b, c and d
    (-1, 0, 0, 1): Transpose.FLIP_LEFT_RIGHT,
    (-1, 0, 0, -1): Transpose.ROTATE_180,
    (1, 0, 0, -1): Transpose.FLIP_TOP_BOTTOM,
    (0, 1, 1, 0): Transpose.TRANSPOSE,
    (0, 1, -1, 0): Transpose.ROTATE_270,
    (0, -1, -1, 0): Transpose.TRANSVERSE,
    (0, -1, 1, 0): Transpose.ROTATE_90,
}


class _Packet(NamedTuple):
    time: int  # in the stream's time base
    duration: int
    key: bool
    shown: bool  # an edit list hides some, which others still depend on


class VideoFile(Video):
    """Its rotation shows only in decoded frames. That may swap the sides of `size` and `grid`, but no token count."""

    def __init__(
        self, data: bytes, spec: VisionSpec, name: str, sizing: Sizing, timing: Timing, policy: MediaPolicy
    ) -> None:
        super().__init__(spec, name, policy)
        self._data, self._sizing, self._demuxer = data, sizing, containers.demuxer(data)
        most = policy.max_video_seconds * _MAX_INDEX_RATE
        if self._demuxer == "mov" and containers.index_exceeds(data, most):
            raise self._too_long(f"has an index that is compressed, or of more than {most} entries")
        with self._open() as (container, stream):
            self._stored = stream.codec_context.width, stream.codec_context.height
            self.size = round(self._stored[0] * (stream.sample_aspect_ratio or 1)), self._stored[1]
            self.check_size(*self._stored)
            if not all(self._stored):
                raise self.error("is damaged (it does not give its size)")
            self._timed = self._demuxer != "avi"  # which has times for decoding, but not for showing
            self._packets = self._scan(container, stream)
            tick = stream.time_base or 0
        self._times = times = sorted(packet.time for packet in self._packets if packet.shown)
        if not times or not tick:
            raise self.error("has no frames")
        self._timed &= len(set(times)) == len(times)
        last = max(self._packets).duration or (times[-1] - times[0]) / max(1, len(times) - 1)
        starts = [float((time - times[0]) * tick) for time in times]
        if (seconds := starts[-1] + float(last * tick)) > policy.max_video_seconds:
            raise self._too_long(f"lasts {seconds:.1f} seconds")
        end = math.inf if timing.video_end is None else timing.video_end
        if not (available := range(bisect_left(starts, timing.video_start or 0), bisect_right(starts, end))):
            raise self.error(f"lasts {seconds:.1f} seconds, and has no frame between video_start and video_end")
        length = _length(starts, seconds, available)
        self.chosen = self.choose_frames(available, length, timing)
        self.time(starts, length)
        self._padded_pixels = math.prod(side + _PADDING for side in self._stored)
        self.plan(sizing, self._padded_pixels * _BYTES_PER_PIXEL)

    def frames(self) -> Iterator[NDArray[np.uint8]]:
        done, frame, turn = 0, None, None
        with self._open() as (container, stream), closing(self._decoded(container, stream)) as frames:
            for count, frame in enumerate(frames):
                if not count:
                    turn = _turn(frame)
                    self.size = turned(self.size, turn)
                    self.grid = self.grid if self._sizing.resized else turned(self.grid, turn)
                index = bisect_left(self._times, frame.pts) if self._timed and frame.pts is not None else count
                while done < len(self.chosen) and self.chosen[done] <= index:
                    yield self._pixels(frame, turn)
                    done += 1
            if frame is None:
                raise self.error("has no frame that can be decoded")
            for _ in self.chosen[done:]:  # a packet may hold no picture, and then the last one stays on show
                yield self._pixels(frame, turn)

    def _pixels(self, frame: av.VideoFrame, turn: Transpose | None) -> NDArray[np.uint8]:
        layout = "rgba" if any(component.is_alpha for component in frame.format.components) else "rgb24"
        picture = PIL.Image.fromarray(frame.to_ndarray(format=layout, threads=1))
        return resized(as_seen(picture), turn, self.processed_size)

    def _scan(self, container: InputContainer, stream: VideoStream) -> list[_Packet]:
        packets: list[_Packet] = []
        total = 0
        for packet in _demuxed(container, stream):
            if len(packets) >= (most := self.policy.max_video_seconds * _MAX_FRAME_RATE):
                raise self._too_long(f"has more than {most} frames, or {_MAX_FRAME_RATE} for each second allowed")
            if (total := total + packet.size) > 2 * len(self._data):
                raise self.error("is damaged (its frames overlap)")
            self._timed &= packet.pts is not None
            time = packet.pts if self._timed else packet.dts
            packets.append(_Packet(time or 0, max(0, packet.duration or 0), packet.is_keyframe, not packet.is_discard))
        return packets

    def _needed(self) -> list[bool]:
        """For each packet, whether a chosen frame may depend on it."""
        if not self._timed:
            return [True] * len(self._packets)
        needed, wanted, earliest = [], {self._times[index] for index in self.chosen}, math.inf
        for packet in reversed(self._packets):
            if packet.time in wanted:
                earliest = min(earliest, packet.time)
            needed.append(earliest < math.inf)
            if packet.key and packet.time <= earliest:  # a frame shown before its key frame needs the one before
                earliest = math.inf
        return needed[::-1]

    def _decoded(self, container: InputContainer, stream: VideoStream) -> Generator[av.VideoFrame, None, None]:
        """In the order of showing, without the stretches that no chosen frame depends on."""
        codec, running = stream.codec_context, False
        codec.thread_count = 1
        codec.options = {"max_pixels": str(min(self._padded_pixels, 2**31 - 1))}  # the container's size may be a lie
        for packet, needed in zip(_demuxed(container, stream), self._needed(), strict=True):
            self.check_wanted()
            if needed:
                yield from codec.decode(packet)
            elif running:
                yield from codec.decode(None)
                codec.flush_buffers()
            running = needed
        if running:
            yield from codec.decode(None)

    @contextmanager
    def _open(self) -> Iterator[tuple[InputContainer, VideoStream]]:
        try:
            container = av.open(
                io.BytesIO(self._data), "r", self._demuxer, container_options=_OPTIONS, metadata_errors="ignore"
            )
        except Exception:
            raise self.error(f"is damaged, or in none of these formats: {containers.NAMES}") from None
        try:
            with container:
                stream = next(
                    (s for s in container.streams.video if Disposition.attached_pic not in s.disposition), None
                )
                if stream is None:
                    raise self.error("has no video track")
                if not stream.codec_context or stream.codec_context.codec.canonical_name not in CODECS:
                    raise self.error(f"uses none of these codecs: {', '.join(CODECS)}")
                for other in container.streams:
                    if other.index != stream.index:
                        other.discard = Discard.all
                yield container, stream
        except RequestError:
            raise
        except Exception as error:  # PyAV raises many types on a damaged file
            raise self.error(f"is damaged ({getattr(error, 'strerror', None) or error!s:.200})") from None

    def _too_long(self, problem: str) -> RequestError:
        return self.error(f"{problem}, and the limit is {self.policy.max_video_seconds} seconds (--max-video-seconds)")


def _demuxed(container: InputContainer, stream: VideoStream) -> Iterator[av.Packet]:
    return (packet for packet in container.demux(stream) if packet.size)


def _length(starts: list[float], seconds: float, frames: range) -> float:
    """How long these frames are shown. Matroska rounds times to milliseconds, which must not cost a pair of frames."""
    return (starts[frames.stop] if frames.stop < len(starts) else seconds) - starts[frames.start] + 0.002


def _turn(frame: av.VideoFrame) -> Transpose | None:
    if (data := frame.side_data.get("DISPLAYMATRIX")) is None:
        return None
    a, b, _, c, d = np.sign(np.frombuffer(bytes(data), np.int32)[:5]).tolist()
    return _TURNS.get((a, b, c, d))
