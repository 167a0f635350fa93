"""Decoding the chosen frames of a video track, and carrying on past damage as a player does."""

import math
from bisect import bisect_left
from collections.abc import Generator, Iterator, Sequence
from contextlib import closing, contextmanager
from fractions import Fraction
from itertools import chain
from typing import NamedTuple, cast

import av
import numpy as np
import PIL.Image
from av.video.codeccontext import VideoCodecContext
from av.video.reformatter import ColorRange
from av.video.stream import VideoStream
from PIL.Image import Transpose

from engine.media.base import Media
from engine.media.framing import framed, framed_size
from engine.media.images import as_seen
from engine.media.video.packet_decoder import AlphaDecoder, PacketDecoder
from engine.media.video.reader import Picture
from engine.media.video.track import Packet, Track

_BYTES_PER_PIXEL = 64  # H.264 and HEVC keep up to 16 frames, here of 10 bits; then come the copies in RGB
_PADDING = 320  # on each side: codecs work in whole blocks, and FFmpeg counts their scratch space as pictures
# These drop a frame without an error when its references are gone. In others a sound packet may hold no picture.
_DROP_SILENTLY = ("h264", "hevc", "mpeg2video")
_TURNS = {  # by the signs of a display matrix's a, b, c and d
    (-1, 0, 0, 1): Transpose.FLIP_LEFT_RIGHT,
    (-1, 0, 0, -1): Transpose.ROTATE_180,
    (1, 0, 0, -1): Transpose.FLIP_TOP_BOTTOM,
    (0, 1, 1, 0): Transpose.TRANSPOSE,
    (0, 1, -1, 0): Transpose.ROTATE_270,
    (0, -1, -1, 0): Transpose.TRANSVERSE,
    (0, -1, 1, 0): Transpose.ROTATE_90,
}


class _Frame(NamedTuple):
    position: int  # in the order of showing
    colour: av.VideoFrame
    alpha: av.VideoFrame | None
    pixel_aspect: Fraction


class TrackReader:
    def __init__(self, data: bytes, video: Media) -> None:
        self._video, self._track = video, (track := Track(data, video))
        times = track.times
        last = max(track.packets).duration or (times[-1] - times[0]) / max(1, len(times) - 1)
        self.starts = [float((time - times[0]) * track.tick) for time in times]
        self.seconds = self.starts[-1] + float(last * track.tick)
        width, height = framed_size(track.stored, track.steps)
        self.size, self.longest_side = (round(width * track.pixel_aspect), height), max(map(max, track.sizes))
        self._max_pixels = max((width + _PADDING) * (height + _PADDING) for width, height in track.sizes)
        decoders = 2 if track.alpha_in_packets or track.alpha_track is not None else 1
        self.reading_bytes = decoders * self._max_pixels * _BYTES_PER_PIXEL
        self.lost_frames = 0
        self._expected: set[int] = set()  # the packets that should have given a frame, by their numbers
        self._failed: set[int] = set()
        self._seen: set[int] = set()
        self._interlaced = False
        self._first_aspect: Fraction | None = None

    def pictures(self, chosen: Sequence[int]) -> Generator[Picture, None, None]:
        """A lost frame is replaced by the last good frame before it, or else by the first good one.

        The replacement may be among the skipped packets. Then decoding starts again, and skips less around each frame.
        """
        done, reach, turn = 0, 0, None
        while done < len(chosen):
            with closing(self._on_show(chosen[done:], reach)) as frames:
                for frame in frames:
                    if not done and not any(isinstance(step, Transpose) for step in self._track.steps):
                        turn = _turn(frame.colour)  # only once, since PyAV's side data keeps its frame in a cycle
                    yield Picture(self._image(frame), turn, frame.pixel_aspect)
                    done += 1
            reach = 4 * reach or 1
        # In an interlaced video a field may have its own packet, which gives no frame.
        expected = self._failed if self._interlaced else self._failed | self._expected
        self.lost_frames = max(int(self._track.broken), self._track.missing + len(expected - self._seen))

    def _on_show(self, chosen: Sequence[int], reach: int) -> Generator[_Frame, None, None]:
        """Yields the frame on screen at each chosen time.

        It ends early if a lost frame's replacement may have been skipped.
        """
        needed = self._needed(chosen, reach)
        skipped = np.zeros(len(self.starts), bool)
        skipped[[self._position(n) for n, p in enumerate(self._track.packets) if p.shown and not needed[n]]] = True

        def stand_in(index: int, held: _Frame | None, following: _Frame | None) -> _Frame | None:
            between = slice(held.position + 1, index) if held else slice(following.position if following else None)
            if skipped[between].any():
                return None
            if not (held or following):
                raise self._video.error("has no frame that can be decoded")
            return held or following

        done, held = 0, None
        with closing(self._decoded(needed)) as frames:
            for frame in frames:
                while done < len(chosen) and chosen[done] <= frame.position:
                    if not (shown := frame if chosen[done] == frame.position else stand_in(chosen[done], held, frame)):
                        return
                    yield shown
                    done += 1
                held = frame
        for index in chosen[done:]:
            if not (shown := stand_in(index, held, None)):
                return
            yield shown

    def _position(self, number: int) -> int:
        return bisect_left(self._track.times, self._track.packets[number].time)

    def _needed(self, chosen: Sequence[int], reach: int) -> list[bool]:
        """For each packet, whether a frame within `reach` of a chosen one may depend on it."""
        track = self._track
        if not track.timed:
            return [True] * len(track.packets)
        near = np.zeros(len(track.times), bool)
        for index in chosen:
            near[max(0, index - reach) : index + reach + 1] = True
        needed, wanted, earliest = [], {track.times[index] for index in np.flatnonzero(near)}, math.inf
        for packet in reversed(track.packets):
            if packet.time in wanted or packet.configures:
                earliest = min(earliest, packet.time)
            needed.append(earliest < math.inf)
            if packet.key and packet.time <= earliest:  # a frame shown before its key frame needs the one before
                earliest = math.inf
        return needed[::-1]

    def _decoded(self, needed: list[bool]) -> Generator[_Frame, None, None]:
        """Yields the frames in the order in which they are shown."""
        track, count, latest = self._track, 0, 0
        with track.open() as stream, self._alpha(stream) as alpha:
            colour = PacketDecoder(stream.codec_context, self._max_pixels)
            aspects: dict[int, Fraction] = {}  # a codec tells only that of the packet that it was given last
            opening = None  # the time of the packet with which this stretch began
            packets = chain(zip(track.demux(stream), needed, strict=True), [(None, False)])
            for number, (packet, wanted) in enumerate(packets):
                self._video.check_wanted()
                alpha.follow(packet if wanted else None, number)
                frames = []
                # On a change of size, some codecs would throw away the frames that they still hold.
                if opening is not None and (not wanted or track.packets[number].configures):
                    frames, opening = colour.drain(), None
                if packet is not None and wanted:
                    opening = track.packets[number].time if opening is None else opening
                    frames += colour.decode(packet, number)
                    self._failed.update(colour.failed[-1:])
                    aspects[number] = colour.codec.sample_aspect_ratio or Fraction(1)
                    if _should_give_a_frame(track.packets[number], opening, colour.codec):
                        self._expected.add(number)
                for frame in frames:
                    source = min(number, len(needed) - 1) if frame.pts is None else frame.pts
                    self._interlaced |= frame.interlaced_frame
                    if track.timed or not colour.codec.has_b_frames:
                        position = self._position(source) if track.timed else source
                    else:  # only the order in which frames come out tells where they belong
                        position, count = count + bisect_left(colour.failed, source), count + 1
                    if colour.failed and position < latest:  # damage upsets the order, and a player drops a late frame
                        continue
                    self._seen.add(source)
                    latest = position
                    yield _Frame(position, frame, alpha.take(source), self._aspect(aspects.pop(source, None)))

    @contextmanager
    def _alpha(self, stream: VideoStream) -> Iterator[AlphaDecoder]:
        track = self._track
        if track.alpha_track is not None:
            with track.open(track.alpha_track) as other:
                yield AlphaDecoder(PacketDecoder(other.codec_context, self._max_pixels), track.demux(other))
        elif track.alpha_in_packets:
            codec = cast(VideoCodecContext, av.CodecContext.create(stream.codec_context.name, "r"))
            yield AlphaDecoder(PacketDecoder(codec, self._max_pixels))
        else:
            yield AlphaDecoder(None)

    def _aspect(self, coded: Fraction | None) -> Fraction:
        """The container overrules the codec on the shape of the first frame's pixels, but knows of no later change."""
        self._first_aspect = self._first_aspect or coded
        return self._track.pixel_aspect * (coded / self._first_aspect if coded and self._first_aspect else 1)

    def _image(self, frame: _Frame) -> PIL.Image.Image:
        track, colour = self._track, frame.colour
        layout = "rgba" if any(component.is_alpha for component in colour.format.components) else "rgb24"
        image = PIL.Image.fromarray(colour.to_ndarray(format=layout, threads=1))
        if frame.alpha is not None:
            # WebM's opacity uses the full range, whatever its stream says.
            given = ColorRange.JPEG if track.alpha_in_packets else None
            mask = frame.alpha.reformat(*image.size, "gray", src_color_range=given, dst_color_range="JPEG", threads=1)
            bands = *image.split()[:3], PIL.Image.fromarray(mask.to_ndarray())
            image = PIL.Image.merge("RGBa" if track.premultiplied else "RGBA", bands).convert("RGBA")
        return framed(as_seen(image), track.steps)


def _should_give_a_frame(packet: Packet, opening: int, codec: VideoCodecContext) -> bool:
    """A frame that is shown before the first of its stretch depends on the stretch before."""
    return packet.shown and packet.time >= opening and codec.codec.canonical_name in _DROP_SILENTLY


def _turn(frame: av.VideoFrame) -> Transpose | None:
    if (data := frame.side_data.get("DISPLAYMATRIX")) is None:
        return None
    a, b, _, c, d = np.sign(np.frombuffer(bytes(data), np.int32)[:5]).tolist()
    return _TURNS.get((a, b, c, d))
