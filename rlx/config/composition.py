# OLD: this whole module goes when its last user has switched to rlx.config.resolver.
# ruff: noqa
import contextlib
from collections.abc import Iterator
from typing import Any

from hydra._internal.hydra import Hydra
from hydra.core.global_hydra import GlobalHydra
from omegaconf import DictConfig, OmegaConf

from rlx.config.hydra_job import has_written_secrets, storable, write_hydra_record  # MOVED
from rlx.config.resolver import Resolved, Resolver
from rlx.config.resolver import new_run_folder  # MOVED
from rlx.config.schema import TrainConfig
from rlx.config.words import Command
from rlx.config.words import hydra_spelling as lenient  # MOVED

CONFIG_NAME = "config"


class Composer(Resolver):  # OLD
    def compose(self, overrides: list[str]) -> DictConfig:
        return tree_of(self.resolve(overrides))

    def compose_job(self, overrides: list[str], number: int) -> DictConfig:
        return tree_of(self.resolve(overrides, number))


def tree_of(resolved: Resolved) -> DictConfig:
    vars(resolved.tree._metadata)["origins"] = resolved.origins
    return resolved.tree


@contextlib.contextmanager
def composing(config_name: str, config_dir: str | None) -> Iterator[Composer]:
    flags = {"--config-name": config_name, "--config-dir": config_dir}
    composer = Composer(Command("", flags, []))
    before = GlobalHydra.instance().hydra
    GlobalHydra.instance().hydra = Hydra("train", composer.loader_for_launcher())
    try:
        yield composer
    finally:
        GlobalHydra.instance().hydra = before


def typed_words(overrides: Any) -> list[str]:
    words: Any = OmegaConf.to_container(overrides)
    return list(words)


def to_train_config(composed: DictConfig) -> TrainConfig:
    return Resolved(composed, vars(composed._metadata)["origins"], [], []).config
