"""Videos to test with, and a short way to send media."""

import base64
import io
from contextlib import suppress
from fractions import Fraction
from tempfile import NamedTemporaryFile

import av
import httpx
import numpy as np

from engine.media.base import MediaPolicy, Sizing
from engine.media.video.file import VideoFile
from engine.media.video.frames import Timing
from tests.support.chats import noise

LOSSLESS = {"container": "matroska", "codec": "ffv1", "layout": "bgr0"}
OWN_SIZE = {"min_pixels": 28 * 28}  # or frames would be enlarged to 128 tokens
_CLIENT = httpx.Client(timeout=60, headers={"Connection": "close"})


def encoded(frames, rate=10, container="mp4", codec="libx264", layout="yuv420p", times=None, prepare=None, **options):
    """`times` are in milliseconds, and `prepare` is called with the stream. `muxing` has the container's options."""
    # A file with a name, since `faststart` opens it a second time.
    with NamedTemporaryFile() as file, av.open(file.name, "w", container, options.pop("muxing", {})) as output:
        stream = output.add_stream(codec, rate=rate, options=options)
        (stream.height, stream.width), stream.pix_fmt = np.asarray(frames[0]).shape[:2], layout
        stream.codec_context.thread_count = 1
        if times:
            stream.codec_context.time_base = Fraction(1, 1000)
        if prepare:
            prepare(stream)
        for index, pixels in enumerate(frames):
            frame = av.VideoFrame.from_ndarray(np.asarray(pixels), "rgba" if np.shape(pixels)[2] == 4 else "rgb24")
            frame.pts = times[index] if times else index
            output.mux(stream.encode(frame))
        output.mux(stream.encode())
        output.close()
        return file.read()


def panning(count, width=56, height=56):
    """Frames that all differ, and that a codec predicts from each other."""
    scene = np.asarray(noise((width + count) // 4 + 1, height // 4).resize((width + count, height)))
    return [scene[:, i : i + width].copy() for i in range(count)]


def every_frame(file):
    with av.open(io.BytesIO(file)) as container:
        return [frame.to_ndarray(format="rgb24") for frame in container.decode(video=0)]


def playable(file):
    """By their times, the frames that PyAV gives if it goes on after each packet that it cannot decode."""
    frames = {}
    with av.open(io.BytesIO(file)) as container:
        container.streams.video[0].thread_count = 1
        for packet in container.demux(video=0):
            if container.format.name == "avi":  # which has no other time, so that FFmpeg guesses one
                packet.pts = packet.dts
            with suppress(av.FFmpegError):
                for frame in packet.decode():
                    if not frames or frame.pts > max(frames):  # a player drops a frame whose time has passed
                        frames[frame.pts] = frame.to_ndarray(format="rgb24")
    return frames


def packets_of(file):
    """Each packet's time, and where its bytes start and end in the file."""
    with av.open(io.BytesIO(file)) as container:
        packets = [packet for packet in container.demux(video=0) if packet.size]
        starts = [file.index(bytes(packet), packet.pos) for packet in packets]
        return [(packet.pts, start, start + packet.size) for packet, start in zip(packets, starts, strict=True)]


def joined(parts, container, codec, layout="yuv420p", aspects=None, **options):
    """One track, at 2 frames a second, of lists of frames that each had an encoder of their own."""
    file, count = io.BytesIO(), 0
    with av.open(file, "w", container) as output:
        stream = output.add_stream(codec, rate=2, options=options)
        (stream.height, stream.width), stream.pix_fmt = parts[0][0].shape[:2], layout
        for index, frames in enumerate(parts):
            encoder = av.CodecContext.create(codec, "w")
            (encoder.height, encoder.width), encoder.pix_fmt = frames[0].shape[:2], layout
            encoder.time_base, encoder.framerate, encoder.thread_count = Fraction(1, 2), Fraction(2), 1
            encoder.options = dict(options)
            if aspects:
                encoder.sample_aspect_ratio = aspects[index]
            packets = []
            for pixels in frames:
                frame = av.VideoFrame.from_ndarray(pixels, "rgb24")
                frame.pts, count = count, count + 1
                packets += encoder.encode(frame)
            for packet in packets + encoder.encode(None):
                packet.stream = stream
                output.mux(packet)
    return file.getvalue()


def opened(spec, file, policy=None, **timing):
    """At the video's own size."""
    return VideoFile(file, spec.vision, "here", Sizing(**OWN_SIZE), Timing(**timing), policy or MediaPolicy())


def frames_of(video):
    return np.concatenate([image.pixels for image in video.decode()])


def video_url(file):
    return "data:video/mp4;base64," + base64.b64encode(file).decode()


def frames_url(files):
    return "data:video/jpeg;base64," + ",".join(base64.b64encode(file).decode() for file in files)


def video_part(file, **options):
    return {"type": "video_url", "video_url": {"url": video_url(file)}, **options}


def send(api, *parts, **fields):
    body = {"messages": [{"role": "user", "content": list(parts)}], "max_tokens": 1} | fields
    return _CLIENT.post(f"{api.url}/v1/chat/completions", json=body)


def seen(api, *parts, **fields):
    """The pixels of each span that reached the model."""
    response = send(api, *parts, **fields)
    assert response.status_code == 200, response.text
    return [span.image.pixels for span in api.last_request.spans]


def refusal(api, *parts, **fields):
    response = send(api, *parts, **fields)
    assert response.status_code == 400, response.text
    return response.json()["error"]["message"]
