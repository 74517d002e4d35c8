"""Hydra's side of a resolved run: its .hydra/ folder, its callbacks, and what its flags print."""

import argparse
from collections.abc import Callable
from pathlib import Path
from typing import Any, TypeVar

from hydra._internal.callbacks import Callbacks
from hydra._internal.hydra import Hydra
from hydra._internal.utils import get_args_parser
from hydra.core.utils import run_job
from hydra.types import HydraContext, RunMode
from omegaconf import DictConfig, OmegaConf

from rlx.config.resolver import Resolver
from rlx.config.secrets import concealed
from rlx.config.words import Command

T = TypeVar("T")


def run_as_hydra_job(
    resolver: Resolver, tree: DictConfig, folder: Path, task: Callable[[], T]
) -> T:
    """Write .hydra/ into a run's folder, and call `task` as Hydra calls its jobs.

    So `hydra.callbacks`, `hydra.job.chdir`, `hydra.job.env_set` and `HydraConfig.get()` all work.
    """
    tree.hydra.mode = RunMode.RUN
    tree.hydra.run.dir = tree.hydra.runtime.output_dir = _escaped(folder)
    write_hydra_record(tree, folder)
    tree.hydra.output_subdir = None  # Hydra would write the record again, with any secrets
    callbacks, config_name = Callbacks(tree), tree.hydra.job.config_name
    context = HydraContext(resolver.loader_for_launcher(), callbacks)
    callbacks.on_run_start(config=tree, config_name=config_name)
    result = run_job(lambda _: task(), tree, "hydra.run.dir", None, context)
    callbacks.on_run_end(config=tree, config_name=config_name, job_return=result)
    return result.return_value  # raises whatever the task raised


def write_hydra_record(tree: DictConfig, folder: Path) -> None:
    """Write the .hydra/ folder that Hydra gives each of its jobs, but without secrets."""
    if tree.hydra.output_subdir is None:
        return
    record = folder / tree.hydra.output_subdir
    record.mkdir(parents=True, exist_ok=True)
    values = storable(tree)
    OmegaConf.save({"hydra": values.pop("hydra")}, record / "hydra.yaml")
    OmegaConf.save(values, record / "config.yaml")
    OmegaConf.save(tree.hydra.overrides.task, record / "overrides.yaml")


def storable(tree: DictConfig) -> dict[str, Any]:
    """Return a tree's values as they were written, with a reference in place of each secret."""
    values: Any = OmegaConf.to_container(tree, enum_to_str=True)
    job = values["hydra"]["job"]
    job["env_set"] |= {name: f"${{oc.env:{name}}}" for name in job["env_copy"]}
    return concealed(values, hold=False)


def has_written_secrets(tree: DictConfig) -> bool:
    """Return True if a record that Hydra itself wrote of this tree would hold a secret."""
    return storable(tree) != OmegaConf.to_container(tree, enum_to_str=True)


def folder_overrides(key: str, folder: Path) -> list[str]:
    """Return the words that pin a folder key, whose default would change with the time."""
    text = _escaped(folder).replace("'", "\\'")
    # To write .hydra/, Hydra reads the path back, and would take ${x} in it for a key.
    no_record = ["hydra.output_subdir=null"] if "${" in text else []
    return [f"{key}='{text}'", *no_record]


def _escaped(folder: Path) -> str:
    return str(folder.absolute()).replace("${", "\\${")


def print_for_flags(command: Command, resolver: Resolver, words: list[str]) -> None:
    """Have Hydra print what --cfg, --info, --hydra-help or --version asks for."""
    from unittest import mock  # slow to import

    flags = [name if value is None else f"{name}={value}" for name, value in command.flags.items()]
    # From Python 3.14, argparse refuses one of Hydra's help texts, which is not a string.
    with mock.patch.object(argparse.ArgumentParser, "_check_help", create=True):
        parser = get_args_parser()
        args = parser.parse_args(flags)
    hydra = Hydra("train", resolver.loader_for_launcher())
    if args.hydra_help:
        hydra.hydra_help(command.config_name, parser, args)
    elif args.cfg:
        hydra.show_cfg(command.config_name, words, args.cfg, args.package, args.resolve)
    else:
        hydra.show_info(args.info, command.config_name, words)
