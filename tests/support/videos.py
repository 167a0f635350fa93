"""Videos to test with, and a short way to send media."""

import base64
import io
from fractions import Fraction

import av
import httpx
import numpy as np

from tests.support.chats import noise

LOSSLESS = {"container": "matroska", "codec": "ffv1", "layout": "bgr0"}
OWN_SIZE = {"min_pixels": 28 * 28}  # or frames would be enlarged to 128 tokens
_CLIENT = httpx.Client(timeout=60, headers={"Connection": "close"})


def encoded(frames, rate=10, container="mp4", codec="libx264", layout="yuv420p", times=None, prepare=None, **options):
    """`times` are in milliseconds, and `prepare` is called with the stream. `muxing` has the container's options."""
    file = io.BytesIO()
    with av.open(file, "w", container, options.pop("muxing", {})) as output:
        stream = output.add_stream(codec, rate=rate, options=options)
        (stream.height, stream.width), stream.pix_fmt = np.asarray(frames[0]).shape[:2], layout
        stream.codec_context.thread_count = 1
        if times:
            stream.codec_context.time_base = Fraction(1, 1000)
        if prepare:
            prepare(stream)
        for index, pixels in enumerate(frames):
            frame = av.VideoFrame.from_ndarray(np.asarray(pixels), "rgb24")
            frame.pts = times[index] if times else index
            output.mux(stream.encode(frame))
        output.mux(stream.encode())
    return file.getvalue()


def panning(count, width=56, height=56):
    """Frames that all differ, and that a codec predicts from each other."""
    scene = np.asarray(noise((width + count) // 4 + 1, height // 4).resize((width + count, height)))
    return [scene[:, i : i + width].copy() for i in range(count)]


def every_frame(file):
    with av.open(io.BytesIO(file)) as container:
        return [frame.to_ndarray(format="rgb24") for frame in container.decode(video=0)]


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
