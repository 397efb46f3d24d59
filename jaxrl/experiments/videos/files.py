"""Writing pictures as a GIF or an MP4."""

import importlib.util
import io
from collections.abc import Iterator
from pathlib import Path
from typing import Any

import numpy as np

from jaxrl.core.errors import ConfigError, missing_extra
from jaxrl.runs.store.paths import as_file, write_whole


def video_file(path: Any) -> Path:
    """Somewhere that a video can be written."""
    file = as_file(path, "output")
    if file.suffix.lower() not in (".gif", ".mp4"):
        raise ConfigError(f"output is {str(file)!r}, but must end in .gif or .mp4")
    if file.suffix.lower() == ".mp4" and importlib.util.find_spec("av") is None:
        raise missing_extra("an MP4", "video")
    return file


def write_video(file: Path, pictures: Iterator[np.ndarray], fps: int) -> None:
    encode = _gif if file.suffix.lower() == ".gif" else _mp4
    encode(buffer := io.BytesIO(), pictures, fps)
    write_whole(file, buffer.getvalue())


def _gif(buffer: io.BytesIO, pictures: Iterator[np.ndarray], fps: int) -> None:
    from PIL import Image

    images = (Image.fromarray(x).quantize(method=Image.Quantize.FASTOCTREE) for x in pictures)
    delay = 10 * max(2, round(100 / fps))  # Browsers slow down a frame that is shorter.
    next(images).save(buffer, "GIF", save_all=True, append_images=images, duration=delay, loop=0)


def _mp4(buffer: io.BytesIO, pictures: Iterator[np.ndarray], fps: int) -> None:
    import av

    with av.open(buffer, "w", "mp4") as container:
        stream = container.add_stream("h264", fps)
        for index, picture in enumerate(pictures):
            even = np.pad(picture, [(0, n % 2) for n in picture.shape[:2]] + [(0, 0)], "edge")
            if index == 0:
                stream.height, stream.width = even.shape[:2]
            container.mux(stream.encode(av.VideoFrame.from_ndarray(even, "rgb24")))
        container.mux(stream.encode())
