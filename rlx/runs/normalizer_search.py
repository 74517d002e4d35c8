"""Finding the VecNormalize file that belongs to a plain model.zip.

SB3 saves the two apart and links them in no way. But a model keeps its last observation, and what
that was before normalising. Those show whether it had a normaliser, and often which.
"""

import contextlib
import re
import shlex
from collections.abc import Iterator
from pathlib import Path
from typing import Any

import numpy as np
from gymnasium import spaces

from rlx.errors import InputError
from rlx.runs.archive import Placeholder, read_attributes, unpickle

_USUAL_CLIP = 10.0
_CLEAR_RATIO = 3.0
# An observation of the model's own training lies within this many deviations of the mean.
_MOST_DEVIATIONS = 50.0
# Larger pickles are replay buffers or data. The statistics of a large image take a few megabytes.
_LARGEST_FILE_BYTES = 50e6


def read_statistics(path: Path) -> Placeholder:
    """A saved VecNormalize, whose `state` has its attributes."""
    try:
        saved = unpickle(path.read_bytes())
    except OSError as error:
        raise InputError(f"Cannot read {path}: {error.strerror}. Check the path.") from None
    except Exception:
        saved = None
    state = getattr(saved, "state", None)
    if not (isinstance(state, dict) and "ret_rms" in state):
        raise InputError(
            f"{path} is no saved VecNormalize. Restore it, or name the model's own with "
            "vecnormalize=FILE."
        )
    return saved


def find_normalizer(model: Path) -> Path | None:
    """The file of the model's normaliser, or None if it had none. Raises if rlx cannot tell."""
    attributes = read_attributes(model)
    had_one = _had_normalizer(attributes)
    if had_one is False:
        return None
    found = {path: state for path, state in _saved_normalizers(model) if _fits(state, attributes)}
    if proven := [path for path, state in found.items() if _made_last_step(state, attributes)]:
        return proven[0]
    if had_one is None and _arrays(attributes, "_last_obs"):
        errors = {path: _relative_error(state, attributes) for path, state in found.items()}
        had_one = any(error < 1 / _CLEAR_RATIO for error in errors.values()) or None
        found = {path: found[path] for path in found if errors[path] < _CLEAR_RATIO}
    elif had_one is None:
        # A model that has never been trained shows nothing, so only a file's name can tell.
        found = {path: found[path] for path in found if "norm" in path.stem.lower()}
    named = [path for path in found if _is_named_after(path, model)]
    beside = [path for path in found if path.parent != model.parent.resolve().parent]
    # A file in the folder above may be anyone's, so it counts only for a model that lacks one.
    likely = named or beside or (list(found) if had_one else [])
    if not likely and not had_one:
        return None
    keys = "Add vecnormalize=FILE, or vecnormalize=none if its observations were not normalised."
    if not likely:
        raise InputError(
            f"{model} was trained under a VecNormalize, whose statistics are neither beside it nor "
            f"in the folder above. {keys}"
        )
    if len(likely) > 1:
        raise InputError(
            f"Several normalisers may belong to {model}: {shlex.join(map(str, likely))}. {keys}"
        )
    if named:
        return named[0]
    if rival := next(_other_models(likely[0], attributes), None):
        raise InputError(f"{likely[0]} may belong to {model} or to {rival}. {keys}")
    if had_one is None and _arrays(attributes, "_last_obs"):
        raise InputError(f"{model} does not show that {likely[0]} belongs to it. {keys}")
    return likely[0]


def _had_normalizer(attributes: dict[str, Any]) -> bool | None:
    """None if the archive does not tell."""
    shown = _shows_normalizer(attributes)
    if "saved_beside" in attributes and not shown:  # rlx saved it, though SB3 may have gone on
        return "vecnormalize.pkl" in attributes["saved_beside"]
    return shown


def _shows_normalizer(attributes: dict[str, Any]) -> bool | None:
    seen, raw = _arrays(attributes, "_last_obs"), _arrays(attributes, "_last_original_obs")
    is_off_policy = "learning_starts" in attributes
    if raw and not is_off_policy:
        return True
    if not (seen and raw):
        return False if seen else None
    # Without a normaliser, an off-policy model's raw observation is the one before the last.
    space = attributes["observation_space"]
    parts: dict[str, Any] = dict(space) if isinstance(space, spaces.Dict) else {"": space}
    differing = [key for key in seen if not np.array_equal(seen[key], raw[key])]
    boxes = [key for key in differing if isinstance(parts[key], spaces.Box)]
    boxes = [key for key in boxes if seen[key].dtype == np.float32]
    if any(_looks_normalized(seen[key], raw[key], parts[key]) for key in boxes):
        return True
    return None if boxes else False


def _looks_normalized(seen: np.ndarray, raw: np.ndarray, space: spaces.Box) -> bool:
    """Whether `seen` cannot well be the environment's next observation after `raw`."""
    if seen.shape != raw.shape or seen.dtype != raw.dtype:
        return True
    size, raw_size = np.abs(seen).max(), np.abs(raw).max()
    is_rescaled = size <= _USUAL_CLIP < raw_size / 2 or 0 < raw_size < size / 100
    return bool(is_rescaled or (_is_inside(raw, space) and not _is_inside(seen, space)))


def _is_inside(observations: np.ndarray, space: spaces.Box) -> bool:
    return bool(((space.low <= observations) & (observations <= space.high)).all())


def _saved_normalizers(model: Path) -> Iterator[tuple[Path, dict[str, Any]]]:
    """Those beside the model, in the folder that RL Zoo names after it, and in the folder above."""
    folder = model.parent
    places = [folder, folder.resolve().parent]
    # RL Zoo saves ENV.zip, best_model.zip and ENV/vecnormalize.pkl.
    places += [each.with_suffix("") for each in sorted(folder.glob("*.zip"))]
    for path in (path for place in places for path in sorted(place.glob("*.pkl"))):
        with contextlib.suppress(InputError, OSError):
            if path.stat().st_size < _LARGEST_FILE_BYTES and not _is_another_steps(path, model):
                yield path, read_statistics(path).state


def _is_another_steps(path: Path, model: Path) -> bool:
    """SB3's CheckpointCallback saves NAME_N_steps.zip and NAME_vecnormalize_N_steps.pkl."""
    return path.stem.endswith("_steps") and path.stem.replace("_vecnormalize", "") != model.stem


def _is_named_after(path: Path, model: Path) -> bool:
    rest = re.sub(r"(?i)[._-]?vec_?norm(ali[sz]e)?", "", path.stem).strip("._-")
    return model.stem in (rest, path.parent.name) or rest.startswith(f"{model.stem}_")


def _other_models(normalizer: Path, attributes: dict[str, Any]) -> Iterator[Path]:
    """The archives of other trainings, at or under a normaliser's folder, that it may belong to."""
    state, folder = read_statistics(normalizer).state, normalizer.parent
    for path in sorted([*folder.glob("*.zip"), *folder.glob("*/*.zip")]):
        with contextlib.suppress(InputError):
            other = read_attributes(path)
            is_other = other.get("start_time") != attributes.get("start_time")
            if is_other and _had_normalizer(other) and _fits(state, other):
                yield path


def _fits(state: dict[str, Any], attributes: dict[str, Any]) -> bool:
    """Whether the model's raw observation could be among those that the statistics are of."""
    raw = _arrays(attributes, "_last_original_obs")
    if not raw:
        return True
    scaled = _standardized(state, raw)
    return scaled is not None and all(np.abs(x).max() < _MOST_DEVIATIONS for x in scaled.values())


def _made_last_step(state: dict[str, Any], attributes: dict[str, Any]) -> bool:
    """Whether the statistics turn a raw observation into the last one that the model saw."""
    seen, clip = _arrays(attributes, "_last_obs"), state["clip_obs"]
    for raw in _arrays(state, "old_obs"), _arrays(attributes, "_last_original_obs"):
        scaled = _standardized(state, raw) if raw and seen else None
        if scaled and all(
            # Where frames were stacked afterwards, the newest comes last.
            x.shape[:-1] == seen[key].shape[:-1]
            and np.allclose(np.clip(x, -clip, clip), seen[key][..., -x.shape[-1] :], atol=1e-5)
            for key, x in scaled.items()
        ):
            return True
    return False


def _relative_error(state: dict[str, Any], attributes: dict[str, Any]) -> float:
    """How far an off-policy model's last observation is from its raw one when that is normalised,
    relative to how far when it is not. Statistics from later in its training come close."""
    seen, raw = _arrays(attributes, "_last_obs"), _arrays(attributes, "_last_original_obs")
    scaled = _standardized(state, raw) or {}
    with_them = sum(np.abs(scaled[key] - seen[key]).sum() for key in scaled)
    without = sum(np.abs(raw[key] - seen[key]).sum() for key in scaled)
    return float(with_them / without) if without else np.inf


def _standardized(state: dict[str, Any], raw: dict[str, np.ndarray]) -> dict[str, Any] | None:
    """The normalised parts of an observation, before clipping. None if they have other shapes."""
    moments = state.get("obs_rms", {}) if state["norm_obs"] else {}
    scaled = {}
    for key, each in (moments if isinstance(moments, dict) else {"": moments}).items():
        mean, variance = each.state["mean"], each.state["var"]
        if key not in raw or raw[key].shape[1:] != mean.shape:
            return None
        scaled[key] = (raw[key] - mean) / np.sqrt(variance + state["epsilon"])
    return scaled


def _arrays(attributes: dict[str, Any], name: str) -> dict[str, np.ndarray]:
    """The parts of a stored batch of observations, by their keys. Empty if there is none."""
    value = attributes.get(name)
    parts = value if isinstance(value, dict) else {"": value}
    return {key: each for key, each in parts.items() if isinstance(each, np.ndarray) and each.size}
