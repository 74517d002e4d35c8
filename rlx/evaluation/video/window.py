"""Showing frames in a window as they are played."""

import os
from collections.abc import Iterator

import numpy as np

from rlx.errors import InputError
from rlx.evaluation.video.encoder import as_rgb

os.environ.setdefault("PYGAME_HIDE_SUPPORT_PROMPT", "1")
import pygame

_SMALLEST_SIDE = 400
_INVISIBLE_DRIVERS = ("dummy", "offscreen")


def open_display() -> None:
    """Raise unless a window can be seen. Call it before an environment chooses SDL's driver."""
    try:
        pygame.display.init()
        # SDL falls back to these in silence.
        is_seen = pygame.display.get_driver() not in _INVISIBLE_DRIVERS
    except pygame.error:
        is_seen = False
    if not is_seen and os.environ.get("SDL_VIDEODRIVER") not in _INVISIBLE_DRIVERS:
        raise InputError(
            "live=true needs a display, and there is none. Leave it out to write a video."
        )


def shown(frames: Iterator[np.ndarray], rate: float, title: str) -> Iterator[np.ndarray]:
    """Pass each frame on after showing it for its time. Closing the window ends them."""
    window, clock = None, pygame.time.Clock()
    try:
        for frame in frames:
            height, width = frame.shape[:2]
            if window is None:
                zoom = max(1, _SMALLEST_SIDE // min(height, width))
                window = pygame.display.set_mode((width * zoom, height * zoom))
                pygame.display.set_caption(title)
            picture = pygame.surfarray.make_surface(as_rgb(frame, (height, width)).swapaxes(0, 1))
            window.blit(pygame.transform.scale(picture, window.get_size()), (0, 0))
            pygame.display.flip()
            clock.tick(rate)
            yield frame
            events = pygame.event.get()
            if any(each.type == pygame.QUIT or _is_escape(each) for each in events):
                return
    finally:
        pygame.display.quit()


def _is_escape(event: pygame.event.Event) -> bool:
    return event.type == pygame.KEYDOWN and event.key == pygame.K_ESCAPE
