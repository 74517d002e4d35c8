"""`rlx train`: train one run, start a sweep, or show a config."""

import contextlib
import dataclasses
import functools
import os
import sys
from typing import Any

import yaml
from hydra.types import RunMode

from rlx.cli.arguments import exit_on_help
from rlx.cli.main import exit_code_of
from rlx.cli.train_help import train_help
from rlx.config.hydra_job import print_for_flags, run_as_hydra_job
from rlx.config.optuna_sweeper import refuse_optuna_sweeper, without_sampler_keys
from rlx.config.resolver import Resolved, Resolver
from rlx.config.schema import TrainConfig
from rlx.config.words import Command, key_of
from rlx.errors import InputError
from rlx.system.children import kill_descendants_on_exit
from rlx.system.console import ignore_broken_pipes
from rlx.system.signals import exit_on_stop_signals
from rlx.system.user_code import add_to_module_path

# The beginnings of the keys that only a sweep reads.
_SWEEP_KEYS = ("hydra.sweep", "hydra.launcher", "hydra/sweeper", "hydra/launcher", "parallel")


def main(arguments: list[str]) -> int:
    """Run the command, and return its exit code."""
    exit_on_help(arguments, train_help(arguments))
    exit_on_stop_signals()
    add_to_module_path(os.getcwd())
    command = _parse(arguments)
    resolver = Resolver(command)
    choices = [resolver.choices(word) for word in command.overrides]
    first_job = without_sampler_keys([words[0] for words in choices if words])
    resolved = resolver.resolve(first_job)
    refuse_optuna_sweeper(command, resolver, resolved.tree)
    is_sweep = "--multirun" in command.flags or resolved.tree.hydra.mode is RunMode.MULTIRUN
    _check_mode(command, choices, is_sweep)
    if command.flags.get("--cfg") == "job":
        _print_config(_fitted(resolver, resolved).config, command.flags.get("--package"))
        return 0
    if command.only_shows:
        if command.flags.get("--cfg") == "all":
            _fitted(resolver, resolved)  # The resolver remembers the environment, for Hydra.
        print_for_flags(command, resolver, first_job)
        return 0
    if is_sweep:
        from rlx.sweeps.grid import run_grid
        from rlx.sweeps.planning import new_sweep_folder

        ignore_broken_pipes()
        return run_grid(new_sweep_folder(resolved), command, resolver, resolved)
    return _train_one(command, resolver, resolved)


def _parse(arguments: list[str]) -> Command:
    """Parse the arguments, and add the ranks and nodes that torchrun asks for."""
    from rlx.launch.checks import torchrun_overrides

    command = Command.parse(arguments)
    if tuning := [word for word in command.overrides if key_of(word).startswith("tune.")]:
        raise InputError(f"{tuning[0]} is for rlx tune. Write that in place of rlx train.")
    from_torchrun = [f"{key}={value}" for key, value in torchrun_overrides().items()]
    return dataclasses.replace(command, overrides=[*from_torchrun, *command.overrides])


def _check_mode(command: Command, choices: list[list[str]], is_sweep: bool) -> None:
    """Refuse a sweep's keys in a single run, and the reverse. Hydra would ignore them."""
    keys = [word.partition("=")[0] for word in command.overrides]
    if is_sweep:
        if "hydra.run.dir" in keys:
            raise InputError("hydra.run.dir is for a single run. A sweep takes hydra.sweep.dir.")
    elif swept := [words for words in choices if len(words) != 1]:
        raise InputError(f"{', '.join(swept[0])} are several runs. Add -m to sweep over them.")
    elif not command.only_shows and (misplaced := [k for k in keys if k.startswith(_SWEEP_KEYS)]):
        raise InputError(f"{misplaced[0]} is for a sweep. Add -m.")


def _train_one(command: Command, resolver: Resolver, resolved: Resolved) -> int:
    from rlx.launch.inspection import inspect_task
    from rlx.launch.start import prepare_new_run, set_up_process, start

    set_up_process(resolved.draft)
    resolved = resolver.fit(resolved, inspect_task)
    config = resolved.config
    launch = prepare_new_run(
        resolved.folder("hydra.run.dir"), config, command.typed, resolved.words
    )
    if not launch.is_new:  # a dry run, or a run that another process of torchrun's has created
        return start(launch)
    with launch.run.starting():
        task = functools.partial(exit_code_of, lambda: start(launch))
        return run_as_hydra_job(resolver, resolved.tree, launch.run.path, task)


def _fitted(resolver: Resolver, resolved: Resolved) -> Resolved:
    from rlx.launch.inspection import inspect_task

    with contextlib.redirect_stdout(sys.stderr):  # The environment may print.
        return resolver.fit(resolved, inspect_task)


def _print_config(config: TrainConfig, package: str | None) -> None:
    """Print the values that a run would use. Hydra's --cfg would print them unresolved."""
    if config.algo._target_:
        from rlx.launch.checks import with_subclass_values

        with kill_descendants_on_exit(), contextlib.redirect_stdout(sys.stderr):
            config = with_subclass_values(config)
    shown: Any = config.to_dict()
    del shown["algo"]["user_keys"], shown["from_seed"]
    for key in package.split(".") if package else []:
        if not isinstance(shown, dict) or key not in shown:
            raise InputError(f"--package {package} is not a key. Leave it out to see them all.")
        shown = shown[key]
    print(yaml.safe_dump(shown, sort_keys=False, allow_unicode=True), end="")
