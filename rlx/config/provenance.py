"""Who set each value: the user, in a word or a YAML file of theirs, or rlx."""

import contextlib
from collections.abc import Iterable, Iterator
from typing import Any

from hydra.core.global_hydra import GlobalHydra
from hydra.core.override_parser.types import Override
from omegaconf import DictConfig, OmegaConf, open_dict

from rlx.config.validation import flatten

# What rlx stores with Hydra, as against what a program of the user's does.
_STORED_BY_RLX = ("schema", "family/", "algorithm/", "logger/", "tuned/values/", "env/")
# Hydra's names for itself, and for the folder of the primary config: rlx's conf/.
_SHIPPED = ("hydra", "main")


@contextlib.contextmanager
def noting_files() -> Iterator[list[tuple[str, bool, Any]]]:
    """Yields the files that Hydra merges in the block: path, whether the user's, and contents.

    Hydra keeps no record of where a value came from, and composing twice would take too long.
    """
    loader: Any = GlobalHydra.instance().config_loader()
    load, files = loader._load_single_config, []

    def load_and_note(default: Any, repo: Any) -> Any:
        loaded, path = load(default=default, repo=repo), default.config_path
        is_stored = loaded.provider == "schema" and path.startswith(_STORED_BY_RLX)
        if not path.startswith("hydra/"):
            is_users = not is_stored and loaded.provider not in _SHIPPED
            files.append((path, is_users, OmegaConf.to_container(loaded.config)))
        return loaded

    loader._load_single_config = load_and_note
    try:
        yield files
    finally:
        del loader._load_single_config


def note_files(composed: DictConfig, files: Iterable[tuple[str, bool, Any]]) -> None:
    """Record the keys to which a file of the user's gave their last value."""
    setters: dict[str, bool] = {}
    for path, is_users, contents in files:
        is_zoo_file = path.startswith("tuned/values/") and bool(composed.get("zoo"))
        setters |= dict.fromkeys(flatten(contents), is_users or is_zoo_file)
    _note(composed, [key for key, is_users in setters.items() if is_users])


def note_overrides(composed: DictConfig, overrides: Iterable[Override]) -> None:
    """Record the keys that these words set."""
    typed = [flatten({each.key_or_group: each.value()}) for each in overrides]
    _note(composed, [*user_keys(composed), *(key for each in typed for key in each)])


def user_keys(composed: DictConfig) -> list[str]:
    """The dotted keys that the user set, even if to their default values."""
    return list(composed.hydra.runtime.user_keys)


def _note(composed: DictConfig, keys: list[str]) -> None:
    with open_dict(composed.hydra.runtime):
        composed.hydra.runtime.user_keys = sorted(set(keys))
