"""The `self.logger` of a user's algorithm and callbacks."""

import io
import logging
import time
from collections.abc import Callable
from numbers import Real
from pathlib import Path
from typing import Any

import numpy as np
import PIL.Image
import torch
from stable_baselines3.common import logger as sb3
from tensorboard.compat.proto.event_pb2 import Event
from tensorboard.compat.proto.summary_pb2 import Summary
from torch.utils.tensorboard import FileWriter, SummaryWriter

from rlx.system.redaction import redacted
from rlx.training.loggers.base import Logger
from rlx.training.loggers.tensorboard import TensorBoardLogger
from rlx.training.loggers.updates import UpdateLogger

_POINTS_IN_A_RUN = 500
# rlx logs these itself, from whole games' raw returns.
_RLXS_OWN = ("rollout/ep_rew_mean", "rollout/ep_len_mean")
_OTHER_TYPES = str, np.ndarray, torch.Tensor, sb3.Figure, sb3.Image, sb3.HParam

log = logging.getLogger(__name__)


class UserLogger(UpdateLogger):
    """Takes all that SB3's logger does: numbers, text, histograms, images and the rest.

    It does not wait for `dump`, which can be rare or never come. `renamed` maps keys to others.
    """

    def __init__(
        self,
        folder: Path,
        loggers: list[Logger],
        steps: Callable[[], int],
        total_timesteps: int,
        renamed: dict[str, str],
    ) -> None:
        (tensorboard,) = [each for each in loggers if isinstance(each, TensorBoardLogger)]
        self._format = _TensorBoardFormat(tensorboard)
        super().__init__(loggers, steps, total_timesteps, _POINTS_IN_A_RUN)
        self.dir, self.output_formats = str(folder), [self._format]
        self._tensorboard, self._renamed = tensorboard, renamed
        self._refused: set[str] = set()

    def record(self, key: str, value: Any, exclude: Any = None) -> None:
        self.name_to_value[key], self._unsent[key] = value, self._steps()
        self.name_to_excluded[key] = self.to_tuple(exclude)

    def record_mean(self, key: str, value: float | None, exclude: Any = None) -> None:
        super().record_mean(key, value, exclude)
        self._unsent[key] = self._steps()

    def dump(self, step: int = 0) -> None:
        if step:
            now = self._steps()
            self._unsent = {key: step if at == now else at for key, at in self._unsent.items()}
        self.send()
        for recorded in self.name_to_value, self.name_to_count, self.name_to_excluded:
            recorded.clear()

    def state_dict(self) -> dict[str, Any]:
        """The numbers since the last `dump`, on which a callback may base what it does."""
        numbers = {key: each for key, each in self.name_to_value.items() if isinstance(each, Real)}
        return {
            "name_to_value": numbers,
            "name_to_count": dict(self.name_to_count),
            "name_to_excluded": {key: self.name_to_excluded.get(key, ()) for key in numbers},
        }

    def load_state_dict(self, state: dict[str, Any]) -> None:
        """Put back what `state_dict` took."""
        self.send()
        for name, values in state.items():
            getattr(self, name).update(values)

    def _scalars(self, keys: list[str], step: int) -> dict[str, float]:
        scalars = {}
        for key in keys:
            value: Any = self.name_to_value.get(key)
            is_excluded = "tensorboard" in self.name_to_excluded.get(key, ())
            if value is None or is_excluded or key in _RLXS_OWN:
                continue
            if _is_scalar(value):
                number = float(value.item() if hasattr(value, "item") else value)
                scalars[self._renamed.get(key, key)] = number
            else:
                self._send_other(key, value, step)
        return scalars

    def _send_other(self, key: str, value: Any, step: int) -> None:
        try:
            if isinstance(value, sb3.Video):
                summary = Summary(value=[Summary.Value(tag=key, image=_as_gif(value))])
                self._tensorboard.add_event(
                    Event(wall_time=time.time(), step=step, summary=summary)
                )
            elif isinstance(value, _OTHER_TYPES):
                self._format.write({key: _without_secrets(value)}, {key: ()}, step)
            else:
                raise TypeError(f"SB3's logger takes no {type(value).__name__}")
        except (TypeError, ValueError, AssertionError) as error:
            if key not in self._refused:
                self._refused.add(key)
                log.warning("%s is left out of TensorBoard: %s", key, error)

    def _do_log(self, args: tuple[Any, ...]) -> None:
        log.info("%s", " ".join(map(str, args)))


class _TensorBoardFormat(sb3.TensorBoardOutputFormat):
    """SB3's own conversions. Its docs have callbacks look this up, to use its `writer`."""

    def __init__(self, tensorboard: TensorBoardLogger) -> None:
        self.writer, self._is_closed = _SummaryWriter(tensorboard), False


class _SummaryWriter(SummaryWriter):
    file_writer: Any
    all_writers: Any

    def __init__(self, tensorboard: TensorBoardLogger) -> None:
        self._own = _FileWriter(tensorboard)
        super().__init__(str(tensorboard.folder))

    def _get_file_writer(self) -> FileWriter:
        self.file_writer = self._own
        self.all_writers = self.all_writers or {self.log_dir: self._own}
        return self._own


class _FileWriter(FileWriter):
    """Writes to the run's own file, which a resume can rewind, in place of starting another."""

    def __init__(self, tensorboard: TensorBoardLogger) -> None:
        self.event_writer = self._tensorboard = tensorboard

    def get_logdir(self) -> str:
        return str(self._tensorboard.folder)

    def flush(self) -> None:
        pass

    def close(self) -> None:
        pass


def _without_secrets(value: Any) -> Any:
    if isinstance(value, sb3.HParam):
        settings = {name: _without_secrets(each) for name, each in value.hparam_dict.items()}
        return sb3.HParam(settings, value.metric_dict)
    return redacted(value) if isinstance(value, str) else value


def _is_scalar(value: Any) -> bool:
    is_array = isinstance(value, np.ndarray | np.generic | torch.Tensor)
    return not isinstance(value, str) and (value.ndim == 0 if is_array else isinstance(value, Real))


def _as_gif(video: sb3.Video) -> Any:
    """torch's own conversion needs moviepy. The videos of a batch go side by side."""
    frames = torch.as_tensor(video.frames).detach().cpu()
    if frames.ndim != 5:
        raise ValueError("a Video's frames have the shape (N, T, C, H, W)")
    if frames.dtype != torch.uint8:
        frames = (frames * 255).clamp(0, 255).to(torch.uint8)
    rows = torch.cat(list(frames), dim=-1).expand(-1, 3, -1, -1).permute(0, 2, 3, 1)
    first, *rest = (PIL.Image.fromarray(each) for each in rows.contiguous().numpy())
    gif = io.BytesIO()
    first.save(gif, "GIF", save_all=True, append_images=rest, duration=1000 / video.fps, loop=0)
    return Summary.Image(
        height=first.height, width=first.width, colorspace=3, encoded_image_string=gif.getvalue()
    )
