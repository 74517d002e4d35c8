"""`rlx train`. Hydra makes a folder before a task runs, so everything is checked before it."""

import contextlib
import dataclasses
import os
import sys
from typing import Any

import yaml
from omegaconf import DictConfig

from rlx.cli.arguments import exit_on_help
from rlx.cli.main import exit_code_of
from rlx.cli.train_help import train_help
from rlx.config.composition import (
    Composer,
    composing,
    has_written_secrets,
    to_train_config,
    typed_words,
    write_hydra_record,
)
from rlx.config.hydra_command import HydraCommand, folder_of, folder_overrides
from rlx.config.overrides import key_of
from rlx.config.schema import TrainConfig
from rlx.config.sweeps import asks_for_search
from rlx.errors import InputError
from rlx.system.children import START_SECONDS, guarding_descendants
from rlx.system.imports import look_for_modules_in
from rlx.system.signals import exit_on_stop_signals
from rlx.system.streams import outlive_readers


def main(arguments: list[str]) -> int:
    """Train one run or a sweep, or show a configuration."""
    exit_on_help(arguments, train_help(arguments))
    exit_on_stop_signals()
    from rlx.launch.starting import torchrun_overrides

    look_for_modules_in(os.getcwd())
    command = HydraCommand.parse(arguments)
    if tuning := [word for word in command.overrides if key_of(word).startswith("tune.")]:
        raise InputError(f"{tuning[0]} is for rlx tune. Write that in place of rlx train.")
    shape = [f"{key}={value}" for key, value in torchrun_overrides().items()]
    command = dataclasses.replace(command, overrides=[*shape, *command.overrides])
    with composing(command.config_name, command.flags.get("--config-dir")) as composer:
        choices = [composer.choices(override) for override in command.overrides]
        first_job = [each[0] for each in choices if each]
        composed = composer.compose(first_job)
        sweeping = "--multirun" in command.flags or str(composed.hydra.mode).endswith("MULTIRUN")
        _check_mode(command, composed, choices, sweeping)
        if sweeping and not command.only_shows:
            return _sweep(command, composer, composed)
    if not command.only_shows:
        return _train_one(command, composed, to_train_config(composed))
    if command.flags.get("--cfg") == "job":
        return _show(to_train_config(composed), command.flags.get("--package"))
    flags = {name: value for name, value in command.flags.items() if name != "--multirun"}
    dataclasses.replace(command, flags=flags, overrides=first_job).run(_no_task)
    return 0


def _check_mode(
    command: HydraCommand, composed: DictConfig, choices: list[list[str]], sweeping: bool
) -> None:
    """Hydra would pass over the keys that belong to its other mode."""
    keys = [override.partition("=")[0] for override in command.overrides]
    if sweeping:
        if "hydra.run.dir" in keys:
            raise InputError("hydra.run.dir is for a single run. A sweep takes hydra.sweep.dir.")
    elif swept := [each for each in choices if len(each) != 1]:
        raise InputError(f"{', '.join(swept[0])} are several runs. Add -m to sweep over them.")
    elif not command.only_shows:
        of_a_sweep = (
            "hydra.sweep",
            "hydra.launcher",
            "hydra/sweeper",
            "hydra/launcher",
            "parallel",
        )
        if misplaced := [key for key in keys if key.startswith(of_a_sweep)]:
            raise InputError(f"{misplaced[0]} is for a sweep. Add -m.")
        if asks_for_search(composed) and composed.hydra.mode is None:
            raise InputError("A search is a sweep. Add -m.")


def _sweep(command: HydraCommand, composer: Composer, composed: DictConfig) -> int:
    from rlx.sweeps.grid import run_grid
    from rlx.sweeps.tuning.starting import start_search

    outlive_readers()
    start = start_search if asks_for_search(composed) else run_grid
    return start(command, composer, composed)


def _train_one(command: HydraCommand, composed: DictConfig, config: TrainConfig) -> int:
    from rlx.launch import torchrun
    from rlx.launch.caller import Caller
    from rlx.launch.node import this_node, torchrun_shape
    from rlx.launch.starting import check_new_run, start, tune_process
    from rlx.runs.creation import create_run, folders_to_make, refuse_if_taken
    from rlx.runs.folder import RunFolder

    run = RunFolder(folder_of(composed, "hydra.run.dir").absolute())
    leads, under_torchrun = this_node(config.hardware).leads, torchrun_shape() is not None
    if leads and not under_torchrun:
        refuse_if_taken(run)
    tune_process(config)
    overrides = typed_words(composed.hydra.overrides.task)
    config = check_new_run(run, config, overrides)
    if not leads:
        patience = max(config.hardware.timeout, START_SECONDS)
        return start(RunFolder(torchrun.learn_folder(patience)), config, Caller())
    if config.hardware.dry_run:
        return start(run, config, Caller())
    if under_torchrun and (earlier := torchrun.earlier_folder(run.path)):
        return start(RunFolder(earlier), config, Caller())
    caller = Caller(new_folders=folders_to_make(run))
    create_run(run, config, command.typed, overrides, os.getcwd())
    if under_torchrun:
        torchrun.announce_folder(run.path)
    # A task's return value is not an exit code.
    exit_codes = []

    def task(_: DictConfig) -> None:
        exit_codes.append(exit_code_of(lambda: start(run, config, caller)))

    corrections = [each for each in overrides if each.startswith(("env=", "env.name="))]
    corrections = [each for each in corrections if each not in command.overrides]
    pinned = folder_overrides("hydra.run.dir", run.path)
    if has_written_secrets(composed):
        write_hydra_record(composed, run.path)
        pinned.append("hydra.output_subdir=null")
    with run.starting():
        command.run(task, *corrections, *pinned)
    return exit_codes[0]


def _show(config: TrainConfig, package: str | None) -> int:
    """Hydra would show the values before they are resolved and given their types."""
    if config.algo._target_:
        from rlx.launch.opening import with_subclass_values

        with guarding_descendants(), contextlib.redirect_stdout(sys.stderr):
            config = with_subclass_values(config)
    shown: Any = config.to_dict()
    del shown["algo"]["user_keys"], shown["from_seed"]
    for key in package.split(".") if package else []:
        if not isinstance(shown, dict) or key not in shown:
            raise InputError(f"--package {package} is not a key. Leave it out to see them all.")
        shown = shown[key]
    print(yaml.safe_dump(shown, sort_keys=False, allow_unicode=True), end="")
    return 0


def _no_task(_: DictConfig) -> None:
    raise AssertionError("Hydra was asked only to show something")
