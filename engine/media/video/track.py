"""The packets of a video track, from FFmpeg, which is given the file's bytes and may open nothing else."""

import io
import math
import re
import statistics
from collections.abc import Iterator
from contextlib import contextmanager
from fractions import Fraction
from itertools import pairwise
from typing import NamedTuple

import av
from av.stream import Discard, Disposition
from av.video.stream import VideoStream

from engine.errors import RequestError
from engine.media import boxes
from engine.media.base import Media, Size
from engine.media.framing import Transform
from engine.media.video import containers, matroska
from engine.media.video.frame_sizes import FrameSizes
from engine.media.video.reader import check_frame_count, too_long

CODECS = ("h264", "hevc", "vp8", "vp9", "av1", "mpeg4", "mpeg2video", "mjpeg", "prores", "ffv1", "gif")
_OPTIONS = {
    "protocol_whitelist": "none",
    # Opening would decode frames before any limit is checked, so only one codec is allowed. MPEG-4's is needed to learn
    # the size, and it reads only headers.
    "codec_whitelist": "mpeg4",
}
# This, times `max_video_seconds`, bounds the entries of an MP4's index over all its tracks.
_MAX_INDEX_RATE = 1200
# This many reads may fail in a row. A demuxer gets past some errors, and repeats others for ever.
_MAX_FAILED_READS = 64
_BLOCK = 16  # a codec may round its size up to this, and leave it to the container to give the true one


class Packet(NamedTuple):
    time: int  # in the stream's time base
    duration: int
    key: bool
    shown: bool  # an edit list hides some, which others still depend on
    configures: bool  # it brings a new size or new settings, which later key frames may not repeat


class Track:
    """Creating one reads through the file, but decodes nothing."""

    def __init__(self, data: bytes, video: Media) -> None:
        self._video, self._demuxer = video, containers.demuxer(data)
        self._max_entries = video.policy.max_video_seconds * _MAX_INDEX_RATE
        if self._demuxer == "mov" and containers.index_exceeds(data, self._max_entries):
            raise too_long(video, f"has an index that is compressed, or of more than {self._max_entries} entries")
        self._boxes = boxes.tracks(data) if self._demuxer == "mov" else []
        self._data = containers.whole_fragments(data) if self._demuxer == "mov" else data
        # Whether frames are gone, even if `missing` cannot count them.
        self.broken = len(self._data) < len(data) or (self._demuxer == "gif" and containers.gif_is_cut_short(data))
        self.timed = self._demuxer != "avi"  # AVI has times for decoding, but not for showing
        with self.open() as stream:
            declared = stream.codec_context.width, stream.codec_context.height
            video.check_size(*declared)
            self.packets, sizes = self._scan(stream)
            self.times = sorted(packet.time for packet in self.packets if packet.shown)
            if not self.times or not stream.time_base:
                raise video.error("has no frames")
            self.tick: Fraction = stream.time_base
            self.timed &= len(set(self.times)) == len(self.times)
            self.stored = _opening_size(declared, sizes)
            if not all(self.stored):
                raise video.error("is damaged (it does not give its size)")
            self.sizes = {self.stored, *sizes}
            self.missing = self._missing(stream)
            self.steps, self.pixel_aspect = self._framing(stream)
            self.alpha_track = next((track.id for track in self._boxes if track.alpha_of == stream.id), None)
            self.alpha_in_packets = any(k.lower() == "alpha_mode" and v == "1" for k, v in stream.metadata.items())
            self.premultiplied = any(track.premultiplied for track in self._boxes if track.id == stream.id)

    @contextmanager
    def open(self, track_id: int | None = None) -> Iterator[VideoStream]:
        """Yields the track that a player would show, unless `track_id` names another."""
        error = self._video.error
        try:
            container = av.open(
                io.BytesIO(self._data), "r", self._demuxer, container_options=_OPTIONS, metadata_errors="ignore"
            )
        except Exception:
            raise error(f"is damaged, or in none of these formats: {containers.NAMES}") from None
        try:
            with container:
                alphas = {track.id for track in self._boxes if track.alpha_of is not None}
                streams = [
                    stream
                    for stream in container.streams.video
                    if Disposition.attached_pic not in stream.disposition
                    and (stream.id not in alphas if track_id is None else stream.id == track_id)
                ]
                if not streams:
                    raise error("has no video track")
                stream = min(streams, key=lambda stream: stream.frames == 1)  # a sequence's cover is listed before it
                if not stream.codec_context or stream.codec_context.codec.canonical_name not in CODECS:
                    raise error(f"uses none of these codecs: {', '.join(CODECS)}")
                for other in container.streams:
                    if other.index != stream.index:
                        other.discard = Discard.all
                yield stream
        except RequestError:
            raise
        except Exception as cause:  # PyAV raises many types on a damaged file
            raise error(f"is damaged ({getattr(cause, 'strerror', None) or cause!s:.200})") from None

    def demux(self, stream: VideoStream) -> Iterator[av.Packet]:
        """Reads on after an error, as a player does."""
        assert isinstance(stream.container, av.container.InputContainer)
        failures = 0
        while failures < _MAX_FAILED_READS:
            try:
                for packet in stream.container.demux(stream):
                    if packet.size:
                        failures = 0
                        yield packet
                return
            except av.FFmpegError:
                failures, self.broken = failures + 1, True

    def _scan(self, stream: VideoStream) -> tuple[list[Packet], list[Size]]:
        """Returns the packets, and the sizes of their frames with one entry for each change."""
        packets: list[Packet] = []
        sizes: list[Size] = []
        total, headers = 0, FrameSizes(stream)
        for packet in self.demux(stream):
            check_frame_count(self._video, len(packets) + 1)
            if (total := total + packet.size) > 2 * len(self._data):
                raise self._video.error("is damaged (its frames overlap)")
            self.timed &= packet.pts is not None
            time, duration = (packet.pts if self.timed else packet.dts) or 0, max(0, packet.duration or 0)
            key, shown, configures = packet.is_keyframe, not packet.is_discard, packet.has_sidedata("new_extradata")
            for size in sorted(headers.of(packet), key=math.prod, reverse=True):  # of layers, the largest is shown
                if sizes[-1:] != [size]:
                    self._video.check_size(*size)
                    sizes.append(size)
                    configures |= key
            packets.append(Packet(time, duration, key, shown, configures))
        return packets, sizes

    def _missing(self, stream: VideoStream) -> int:
        """How many frames the file should hold and does not. Without an index, it is estimated from their rate."""
        start, end = self.times[0], None
        step = statistics.median([b - a for a, b in pairwise(self.times)] or [self.packets[0].duration]) or math.inf
        if self._demuxer == "matroska" and matroska.is_broken(self._data, self._max_entries):
            seconds, self.broken = _matroska_seconds(stream), True
            end = seconds / self.tick if seconds else self.times[-1] + step
        elif self._demuxer == "avi" and containers.avi_is_cut_short(self._data):
            end = stream.frames
        if end is not None and step < math.inf:
            return max(0, round((end - start) / step) - len(self.times))
        if len(stream.index_entries) <= len(self.packets):
            return 0
        return max(0, sum(entry.size != 0 for entry in stream.index_entries) - len(self.packets))

    def _framing(self, stream: VideoStream) -> tuple[list[Transform], Fraction]:
        """Returns the crops and turns, and the pixels' shape.

        With a crop, FFmpeg can mistake the smaller display size for a sign of narrow pixels.
        """
        aspect = stream.sample_aspect_ratio or Fraction(1)
        if self._demuxer == "matroska":
            crop, has_display_size = matroska.crop(self._data)
            return ([crop], aspect if has_display_size else Fraction(1)) if crop else ([], aspect)
        own = next((track.properties for track in self._boxes if track.id == stream.id), {})
        cover = boxes.picture_properties(self._data) if self._boxes else {}
        steps = boxes.steps(own, self.stored) or boxes.steps(cover, self.stored)
        return steps, boxes.pixel_aspect(own) if steps else aspect


def _opening_size(declared: Size, sizes: list[Size]) -> Size:
    """Returns the container's size, unless the first frame shows that it is missing or understated."""
    if sizes and any(not given or true >= given + _BLOCK for given, true in zip(declared, sizes[0], strict=True)):
        return sizes[0]
    return declared


def _matroska_seconds(stream: VideoStream) -> float:
    """Prefers the track's own length, since the sound may go on for longer. A live recording gives zero."""
    assert isinstance(stream.container, av.container.InputContainer)
    if tag := re.match(r"(\d{1,6}):(\d\d):(\d\d\.\d+)", stream.metadata.get("DURATION", "")):
        return 3600 * int(tag[1]) + 60 * int(tag[2]) + float(tag[3])
    return (stream.container.duration or 0) / av.time_base
