"""Read a saved VecNormalize, and find the one that belongs to a plain model.zip.

SB3 saves a model and its normaliser in two files, with no link between them. But the model keeps
its last observation both as the network saw it and raw. That pair shows whether the model had a
normaliser, and often which.
"""

import contextlib
import re
import shlex
from collections.abc import Iterator, Mapping
from pathlib import Path
from typing import Any

import numpy as np
from gymnasium import spaces
from stable_baselines3.common.running_mean_std import RunningMeanStd
from stable_baselines3.common.vec_env import VecNormalize

from rlx.algorithms.policy import by_key
from rlx.algorithms.sb3.inference import last_observations
from rlx.errors import InputError
from rlx.runs.archive import Placeholder, is_plain, read_attributes, unpickle
from rlx.system.user_code import import_object

_DEFAULT_CLIP = 10.0  # VecNormalize's clip_obs
# One error is clearly smaller than another if it is smaller by this factor.
_CLEAR_RATIO = 3.0
# An observation from a model's own training lies within this many deviations of the mean.
_MAX_DEVIATIONS = 50.0
# Larger pickles are replay buffers or data. The statistics of a large image take a few megabytes.
_MAX_FILE_BYTES = 50e6
_REMEDY = "Add vecnormalize=FILE, or vecnormalize=none if its observations were not normalised."

Arrays = dict[str, np.ndarray]  # a batch of observations, as `by_key` splits it
Statistics = Mapping[str, Any]  # the attributes of a saved VecNormalize


def read_normalizer(path: Path) -> VecNormalize:
    """Rebuild a saved VecNormalize from its data. The result wraps no environment."""
    saved = _read_pickle(path)
    class_path = type(saved).path
    cls = import_object(class_path, f"{path} needs the class {class_path}")
    if not (isinstance(cls, type) and issubclass(cls, VecNormalize)):
        raise InputError(f"{path} holds a {class_path}, which is no VecNormalize. Name another.")
    state = {name: value for name, value in saved.state.items() if is_plain(value)}
    for name in saved.state.keys() & {"obs_rms", "ret_rms"}:
        state[name] = _rebuild_moments(saved.state[name])
    normalizer = cls.__new__(cls)
    normalizer.__setstate__(state)
    return normalizer


def _read_pickle(path: Path) -> Placeholder:
    try:
        saved = unpickle(path.read_bytes())
    except OSError as error:
        raise InputError(f"Cannot read {path}: {error.strerror}. Check the path.") from None
    except Exception:  # a damaged pickle can raise anything
        saved = None
    state = getattr(saved, "state", None)
    if not (isinstance(state, dict) and "ret_rms" in state):
        raise InputError(
            f"{path} is no saved VecNormalize. Restore it, or name the model's own with "
            "vecnormalize=FILE."
        )
    return saved


def _rebuild_moments(saved: Placeholder | dict[str, Placeholder]) -> object:
    if isinstance(saved, dict):
        return {key: _rebuild_moments(part) for key, part in saved.items()}
    moments = RunningMeanStd()
    vars(moments).update(saved.state)
    return moments


def find_normalizer(path: Path) -> Path | None:
    """Return the file of a model's normaliser, or None if the model had no normaliser.

    Raises InputError if the files do not settle the question.
    """
    model = _Evidence(path)
    had_normalizer = model.had_normalizer()
    if had_normalizer is False:
        return None
    candidates = {file: stats for file, stats in _normalizers_near(path) if model.fits(stats)}
    for file, statistics in candidates.items():
        if model.was_normalized_by(statistics):
            return file

    # No file is proven to be the model's own, so drop the unlikely ones.
    if had_normalizer is None and model.seen:
        errors = {file: model.relative_error(stats) for file, stats in candidates.items()}
        if any(error < 1 / _CLEAR_RATIO for error in errors.values()):
            had_normalizer = True
        files = [file for file, error in errors.items() if error < _CLEAR_RATIO]
    elif had_normalizer is None:
        # An untrained model has no observations, so only a file's name can tell.
        files = [file for file in candidates if "norm" in file.stem.lower()]
    else:
        files = list(candidates)
    return _choose_among(files, model, is_needed=bool(had_normalizer))


def _choose_among(files: list[Path], model: "_Evidence", *, is_needed: bool) -> Path | None:
    """Choose a normaliser by its name and place. `is_needed` says that the model had one."""
    named = [file for file in files if _is_named_after(file, model.path)]
    beside = [file for file in files if file.parent != model.path.parent.resolve().parent]
    # A file in the folder above may be anyone's, so it counts only for a model that needs one.
    likely = named or beside or (files if is_needed else [])
    if not likely and not is_needed:
        return None
    if not likely:
        raise InputError(
            f"{model.path} was trained under a VecNormalize, whose statistics are neither beside "
            f"it nor in the folder above. {_REMEDY}"
        )
    if len(likely) > 1:
        names = shlex.join(map(str, likely))
        raise InputError(f"Several normalisers may belong to {model.path}: {names}. {_REMEDY}")
    if named:
        return named[0]
    if rival := _find_rival_model(likely[0], model):
        raise InputError(f"{likely[0]} may belong to {model.path} or to {rival}. {_REMEDY}")
    if model.seen and not is_needed:
        raise InputError(f"{model.path} does not show that {likely[0]} belongs to it. {_REMEDY}")
    return likely[0]


class _Evidence:
    """What a model.zip shows about its normaliser."""

    def __init__(self, path: Path) -> None:
        self.path = path
        self.attributes = read_attributes(path)
        self.seen, self.raw = map(_arrays, last_observations(self.attributes))

    def had_normalizer(self) -> bool | None:
        """Return whether the model was trained under a VecNormalize, or None if that is unclear."""
        shown = self._observations_show_normalizer()
        # rlx lists the files that it saves with a model. SB3 may have trained the model on since.
        if "saved_beside" in self.attributes and not shown:
            return "vecnormalize.pkl" in self.attributes["saved_beside"]
        return shown

    def _observations_show_normalizer(self) -> bool | None:
        is_off_policy = "learning_starts" in self.attributes
        if self.raw and not is_off_policy:
            return True  # an on-policy model keeps a raw observation only under a normaliser
        if not self.seen:
            return None
        if not self.raw:
            return False
        # Without a normaliser, an off-policy model's raw observation is the one before the last.
        parts = by_key(self.attributes["observation_space"])
        changed = [
            key
            for key, seen in self.seen.items()
            if isinstance(parts[key], spaces.Box)
            and seen.dtype == np.float32
            and not np.array_equal(seen, self.raw[key])
        ]
        if any(_looks_normalized(self.seen[key], self.raw[key], parts[key]) for key in changed):
            return True
        return None if changed else False

    def fits(self, statistics: Statistics) -> bool:
        """Return whether the raw observation is plausible under these statistics."""
        if not self.raw:
            return True
        scaled = _standardize(self.raw, statistics)
        if scaled is None:
            return False
        return all(np.abs(part).max() < _MAX_DEVIATIONS for part in scaled.values())

    def was_normalized_by(self, statistics: Statistics) -> bool:
        """Return whether the statistics turn a raw observation into the last one that was seen."""
        clip = statistics["clip_obs"]
        for raw in _arrays(statistics.get("old_obs")), self.raw:
            scaled = _standardize(raw, statistics) if raw and self.seen else None
            if scaled and all(
                _is_newest_frame(np.clip(part, -clip, clip), self.seen[key])
                for key, part in scaled.items()
            ):
                return True
        return False

    def relative_error(self, statistics: Statistics) -> float:
        """Return how much nearer normalising brings the raw observation to the one that was seen.

        This is the distance with the statistics over the distance without them. It is small even
        for statistics from later in the model's training.
        """
        scaled = _standardize(self.raw, statistics) or {}
        error_with = sum(np.abs(scaled[key] - self.seen[key]).sum() for key in scaled)
        error_without = sum(np.abs(self.raw[key] - self.seen[key]).sum() for key in scaled)
        return float(error_with / error_without) if error_without else np.inf


def _arrays(observations: object) -> Arrays:
    parts = by_key(observations).items()
    return {key: part for key, part in parts if isinstance(part, np.ndarray) and part.size}


def _standardize(raw: Arrays, statistics: Statistics) -> Arrays | None:
    """Return the parts that the statistics normalise, unclipped, or None if the shapes differ."""
    scaled = {}
    moments = statistics.get("obs_rms", {}) if statistics["norm_obs"] else {}
    for key, part in by_key(moments).items():
        mean, variance = part.state["mean"], part.state["var"]
        if key not in raw or raw[key].shape[1:] != mean.shape:
            return None
        scaled[key] = (raw[key] - mean) / np.sqrt(variance + statistics["epsilon"])
    return scaled


def _is_newest_frame(frame: np.ndarray, seen: np.ndarray) -> bool:
    """Return whether `seen` is `frame`, or is a stack of frames that ends with it."""
    if frame.shape[:-1] != seen.shape[:-1]:
        return False
    return np.allclose(frame, seen[..., -frame.shape[-1] :], atol=1e-5)


def _looks_normalized(seen: np.ndarray, raw: np.ndarray, space: spaces.Box) -> bool:
    """Return whether `seen` is too unlike `raw` to be the environment's next observation."""
    if seen.shape != raw.shape or seen.dtype != raw.dtype:
        return True
    size, raw_size = np.abs(seen).max(), np.abs(raw).max()
    is_rescaled = size <= _DEFAULT_CLIP < raw_size / 2 or 0 < raw_size < size / 100
    return bool(is_rescaled or (_is_in_bounds(raw, space) and not _is_in_bounds(seen, space)))


def _is_in_bounds(observations: np.ndarray, space: spaces.Box) -> bool:
    return bool(((space.low <= observations) & (observations <= space.high)).all())


def _normalizers_near(model: Path) -> Iterator[tuple[Path, Statistics]]:
    """Yield the normalisers beside a model, in the folder above, and in RL Zoo's subfolder."""
    folders = [model.parent, model.parent.resolve().parent]
    # RL Zoo saves ENV.zip, best_model.zip and ENV/vecnormalize.pkl.
    folders += [archive.with_suffix("") for archive in sorted(model.parent.glob("*.zip"))]
    for folder in folders:
        for file in sorted(folder.glob("*.pkl")):
            with contextlib.suppress(InputError, OSError):
                if file.stat().st_size < _MAX_FILE_BYTES and not _is_of_other_step(file, model):
                    yield file, _read_pickle(file).state


def _is_of_other_step(file: Path, model: Path) -> bool:
    # SB3's CheckpointCallback saves NAME_N_steps.zip and NAME_vecnormalize_N_steps.pkl.
    return file.stem.endswith("_steps") and file.stem.replace("_vecnormalize", "") != model.stem


def _is_named_after(file: Path, model: Path) -> bool:
    name = re.sub(r"(?i)[._-]?vec_?norm(ali[sz]e)?", "", file.stem).strip("._-")
    return model.stem in (name, file.parent.name) or name.startswith(f"{model.stem}_")


def _find_rival_model(normalizer: Path, model: _Evidence) -> Path | None:
    """Return a model of another training, near a normaliser, that the normaliser may belong to."""
    statistics, folder = _read_pickle(normalizer).state, normalizer.parent
    for path in sorted([*folder.glob("*.zip"), *folder.glob("*/*.zip")]):
        with contextlib.suppress(InputError):
            other = _Evidence(path)
            is_rival = other.attributes.get("start_time") != model.attributes.get("start_time")
            if is_rival and other.had_normalizer() and other.fits(statistics):
                return path
    return None
