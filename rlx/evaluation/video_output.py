"""Where a video's frames go: into an mp4 or GIF file, or into a window."""

import contextlib
import itertools
import os
import subprocess
import tempfile
from collections.abc import Iterator
from pathlib import Path

import imageio_ffmpeg
import numpy as np

from rlx.errors import InputError, RunError
from rlx.system.files import atomic_write

# ffmpeg's output options for each suffix.
FORMATS = {
    # H.264 needs an even width and height.
    ".mp4": "-vf pad=ceil(iw/2)*2:ceil(ih/2)*2 -c:v libx264 -pix_fmt yuv420p -movflags +faststart",
    # Each frame gets its own palette. A shared palette would need the whole video in memory.
    ".gif": "-vf split[a][b];[a]palettegen=stats_mode=single[p];[b][p]paletteuse=new=1",
}
_MIN_WINDOW_SIDE = 400
_INVISIBLE_DRIVERS = ("dummy", "offscreen")


def encode(frames: Iterator[np.ndarray], frames_per_second: float, path: Path) -> None:
    """Write frames to a video file, in the format that its suffix names.

    This runs imageio-ffmpeg's ffmpeg directly. That library's own writer ignores the exit code,
    and so can leave an empty file.
    """
    first = next(frames)
    height, width = first.shape[:2]
    source = f"-f rawvideo -pix_fmt rgb24 -s {width}x{height} -r {frames_per_second:.4f} -i -"
    options = f"-v error -y {source} {FORMATS[path.suffix.lower()]} -threads 1".split()
    with atomic_write(path) as partial, tempfile.TemporaryFile() as stderr:
        try:
            command = [imageio_ffmpeg.get_ffmpeg_exe(), *options, f"file:{partial}"]
            ffmpeg = subprocess.Popen(command, stdin=subprocess.PIPE, stderr=stderr)
        except (OSError, RuntimeError) as error:
            raise RunError(
                f"The encoder did not start: {error}. Reinstall imageio-ffmpeg."
            ) from None
        assert ffmpeg.stdin is not None
        try:
            with contextlib.suppress(BrokenPipeError), ffmpeg.stdin:
                for frame in itertools.chain([first], frames):
                    ffmpeg.stdin.write(_as_rgb(frame, (height, width)).tobytes())
            ffmpeg.wait()
        finally:
            ffmpeg.kill()
            ffmpeg.wait()
        if ffmpeg.returncode != 0 or not partial.exists() or partial.stat().st_size == 0:
            stderr.seek(0)
            reason = stderr.read().decode(errors="replace").strip()[-500:] or "no output"
            raise RunError(f"The encoder failed on {path} (code {ffmpeg.returncode}): {reason}")


def open_display() -> None:
    """Raise InputError unless a window would be visible.

    Call this before building an environment, which may choose SDL's video driver itself.
    """
    os.environ.setdefault("PYGAME_HIDE_SUPPORT_PROMPT", "1")
    import pygame

    try:
        pygame.display.init()
        # Without a display, SDL silently falls back to an invisible driver.
        is_visible = pygame.display.get_driver() not in _INVISIBLE_DRIVERS
    except pygame.error:
        is_visible = False
    if not is_visible and os.environ.get("SDL_VIDEODRIVER") not in _INVISIBLE_DRIVERS:
        raise InputError(
            "live=true needs a display, and there is none. Leave it out to write a video."
        )


def show_in_window(
    frames: Iterator[np.ndarray], frames_per_second: float, title: str
) -> Iterator[np.ndarray]:
    """Show each frame in real time and yield it, until the window is closed or Esc is pressed."""
    import pygame

    window, clock = None, pygame.time.Clock()
    try:
        for frame in frames:
            height, width = frame.shape[:2]
            if window is None:
                zoom = max(1, _MIN_WINDOW_SIDE // min(height, width))
                window = pygame.display.set_mode((width * zoom, height * zoom))
                pygame.display.set_caption(title)
            picture = pygame.surfarray.make_surface(_as_rgb(frame, (height, width)).swapaxes(0, 1))
            window.blit(pygame.transform.scale(picture, window.get_size()), (0, 0))
            pygame.display.flip()
            clock.tick(frames_per_second)
            yield frame
            for event in pygame.event.get():
                is_escape = event.type == pygame.KEYDOWN and event.key == pygame.K_ESCAPE
                if is_escape or event.type == pygame.QUIT:
                    return
    finally:
        pygame.display.quit()


def _as_rgb(frame: np.ndarray, size: tuple[int, int]) -> np.ndarray:
    """Return a frame as three channels of bytes. Raises unless it has this height and width."""
    if frame.shape[:2] != size:
        raise RunError(
            f"render() changed its size from {size} to {frame.shape[:2]}. Keep one size."
        )
    return np.broadcast_to(np.atleast_3d(frame)[:, :, :3], (*size, 3)).astype(np.uint8)
