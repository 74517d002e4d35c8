"""The `self.logger` of the user's subclass and callbacks."""

import io
import logging
import time
from collections.abc import Callable
from numbers import Real
from typing import Any

import numpy as np
import PIL.Image
import torch
from stable_baselines3.common import logger as sb3
from tensorboard.compat.proto.event_pb2 import Event
from tensorboard.compat.proto.summary_pb2 import Summary
from torch.utils.tensorboard import FileWriter, SummaryWriter

from rlx.config.environments import SUCCESS_KEY
from rlx.config.schema import TrainConfig
from rlx.system.redaction import redact
from rlx.training.context import RankContext
from rlx.training.metrics import TensorBoardLogger, UpdateLogger

# rlx logs these itself, from the raw returns of whole episodes.
_LOGGED_BY_RLX = ("rollout/ep_rew_mean", "rollout/ep_len_mean")
_OTHER_TYPES = str, np.ndarray, torch.Tensor, sb3.Figure, sb3.Image, sb3.HParam

log = logging.getLogger(__name__)


class UserLogger(UpdateLogger):
    """A logger that takes all that SB3's does: numbers, text, histograms, images and videos.

    It does not wait for `dump`, which may be rare or never come.
    """

    points_per_run = 500

    def __init__(
        self, context: RankContext, tensorboard: TensorBoardLogger, step: Callable[[], int]
    ) -> None:
        super().__init__([tensorboard], step, context.config.total_timesteps)
        self._tensorboard, self._format = tensorboard, _TensorBoardFormat(tensorboard)
        self.dir, self.output_formats = str(context.run.path), [self._format]
        self._renamed = _renamed_keys(context.config)
        self._refused: set[str] = set()

    def record(self, key: str, value: Any, exclude: Any = None) -> None:
        self.name_to_value[key], self._unsent[key] = value, self._step()
        self.name_to_excluded[key] = self.to_tuple(exclude)

    def record_mean(self, key: str, value: float | None, exclude: Any = None) -> None:
        super().record_mean(key, value, exclude)
        self._unsent[key] = self._step()

    def dump(self, step: int = 0) -> None:
        if step:
            now = self._step()
            self._unsent = {key: step if at == now else at for key, at in self._unsent.items()}
        self.send()
        for recorded in self.name_to_value, self.name_to_count, self.name_to_excluded:
            recorded.clear()

    def state_dict(self) -> dict[str, Any]:
        """Return the numbers since the last `dump`, on which a callback may base what it does."""
        numbers = {key: x for key, x in self.name_to_value.items() if isinstance(x, Real)}
        return {
            "name_to_value": numbers,
            "name_to_count": dict(self.name_to_count),
            "name_to_excluded": {key: self.name_to_excluded.get(key, ()) for key in numbers},
        }

    def load_state_dict(self, state: dict[str, Any]) -> None:
        """Restore what `state_dict` returned."""
        self.send()
        for name, values in state.items():
            getattr(self, name).update(values)

    def _scalars(self, keys: list[str], step: int) -> dict[str, float]:
        scalars = {}
        for key in keys:
            value: Any = self.name_to_value.get(key)
            is_excluded = "tensorboard" in self.name_to_excluded.get(key, ())
            if value is None or is_excluded or key in _LOGGED_BY_RLX:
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

    def log(self, *args: Any, level: int = sb3.INFO) -> None:
        if self.level <= level:
            log.info("%s", " ".join(map(str, args)))


def _renamed_keys(config: TrainConfig) -> dict[str, str]:
    """Return new names for the keys of SB3's that would mix with curves of rlx's own."""
    renamed = {}
    if config.eval.episodes:
        # These come from an EvalCallback.
        renamed["eval/mean_reward"] = "eval/callback_mean_reward"
        renamed["eval/success_rate"] = "eval/callback_success_rate"
    if SUCCESS_KEY in config.env.info_keys:
        # SB3 leaves out the episodes that lack the key, and counts lost lives as episodes.
        renamed["rollout/success_rate"] = "rollout/sb3_success_rate"
    return renamed


class _TensorBoardFormat(sb3.TensorBoardOutputFormat):
    """SB3's conversions to TensorBoard. Callbacks look for this class to use its `writer`."""

    def __init__(self, tensorboard: TensorBoardLogger) -> None:
        self.writer, self._is_closed = _SummaryWriter(tensorboard), False


class _SummaryWriter(SummaryWriter):
    """torch's SummaryWriter on the run's own event file."""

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
    """Writes to the run's own file, which a resume can rewind, and starts no other."""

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
        settings = {name: _without_secrets(item) for name, item in value.hparam_dict.items()}
        return sb3.HParam(settings, value.metric_dict)
    return redact(value) if isinstance(value, str) else value


def _is_scalar(value: Any) -> bool:
    is_array = isinstance(value, np.ndarray | np.generic | torch.Tensor)
    return not isinstance(value, str) and (value.ndim == 0 if is_array else isinstance(value, Real))


def _as_gif(video: sb3.Video) -> Any:
    """Encode a batch of videos side by side. torch's own conversion would need moviepy."""
    frames = torch.as_tensor(video.frames).detach().cpu()
    if frames.ndim != 5:
        raise ValueError("a Video's frames have the shape (N, T, C, H, W)")
    if frames.dtype != torch.uint8:
        frames = (frames * 255).clamp(0, 255).to(torch.uint8)
    rows = torch.cat(list(frames), dim=-1).expand(-1, 3, -1, -1).permute(0, 2, 3, 1)
    first, *rest = (PIL.Image.fromarray(frame) for frame in rows.contiguous().numpy())
    gif = io.BytesIO()
    first.save(gif, "GIF", save_all=True, append_images=rest, duration=1000 / video.fps, loop=0)
    return Summary.Image(
        height=first.height, width=first.width, colorspace=3, encoded_image_string=gif.getvalue()
    )
