# OLD: this whole module goes when its last user has switched to rlx.config.resolver.
# ruff: noqa
from pathlib import Path

from omegaconf import DictConfig

from rlx.config.hydra_job import folder_overrides  # MOVED
from rlx.config.resolver import Resolved, resolve_one_run
from rlx.config.schema import TrainConfig
from rlx.config.words import Command as HydraCommand  # MOVED


def compose_one_run(arguments: list[str]) -> tuple[DictConfig, TrainConfig, Path]:
    resolved = resolve_one_run(arguments)
    return resolved.tree, resolved.config, resolved.folder("hydra.run.dir")


def folder_of(composed: DictConfig, key: str) -> Path:
    return Resolved(composed, {}, [], []).folder(key)
