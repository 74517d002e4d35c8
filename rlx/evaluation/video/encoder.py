"""Streaming frames to an mp4 or GIF through imageio-ffmpeg's own ffmpeg."""

import contextlib
import itertools
import subprocess
import tempfile
from collections.abc import Iterator
from pathlib import Path

import imageio_ffmpeg
import numpy as np

from rlx.errors import RunError
from rlx.system.files import atomic_write

FORMATS = {
    # H.264 needs even sides.
    ".mp4": "-vf pad=ceil(iw/2)*2:ceil(ih/2)*2 -c:v libx264 -pix_fmt yuv420p -movflags +faststart",
    # One palette for each frame; one for the whole video would hold all of it in memory.
    ".gif": "-vf split[a][b];[a]palettegen=stats_mode=single[p];[b][p]paletteuse=new=1",
}


def encode(frames: Iterator[np.ndarray], frames_per_second: float, path: Path) -> None:
    """Write frames to a video, in the format that its suffix names.

    imageio-ffmpeg's writer ignores ffmpeg's exit code, and so can leave an empty file.
    """
    first = next(frames)
    height, width = first.shape[:2]
    source = f"-f rawvideo -pix_fmt rgb24 -s {width}x{height} -r {frames_per_second:.4f} -i -"
    options = f"-v error -y {source} {FORMATS[path.suffix.lower()]} -threads 1".split()
    with atomic_write(path) as partial, tempfile.TemporaryFile() as complaints:
        try:
            command = [imageio_ffmpeg.get_ffmpeg_exe(), *options, f"file:{partial}"]
            ffmpeg = subprocess.Popen(command, stdin=subprocess.PIPE, stderr=complaints)
        except (OSError, RuntimeError) as error:
            raise RunError(
                f"The encoder did not start: {error}. Reinstall imageio-ffmpeg."
            ) from None
        assert ffmpeg.stdin is not None
        try:
            with contextlib.suppress(BrokenPipeError), ffmpeg.stdin:
                for frame in itertools.chain([first], frames):
                    ffmpeg.stdin.write(as_rgb(frame, (height, width)).tobytes())
            ffmpeg.wait()
        finally:
            ffmpeg.kill()
            ffmpeg.wait()
        if ffmpeg.returncode != 0 or not partial.exists() or partial.stat().st_size == 0:
            complaints.seek(0)
            reason = complaints.read().decode(errors="replace").strip()[-500:] or "no output"
            raise RunError(f"The encoder failed on {path} (code {ffmpeg.returncode}): {reason}")


def as_rgb(frame: np.ndarray, size: tuple[int, int]) -> np.ndarray:
    """A frame as three channels of bytes. Raises unless it has this height and width."""
    if frame.shape[:2] != size:
        raise RunError(
            f"render() changed its size from {size} to {frame.shape[:2]}. Keep one size."
        )
    return np.broadcast_to(np.atleast_3d(frame)[:, :, :3], (*size, 3)).astype(np.uint8)
