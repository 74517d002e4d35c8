"""The `rlx tune` command."""

import os

from rlx.cli.arguments import exit_on_help
from rlx.config.optuna_sweeper import uses_optuna_sweeper
from rlx.config.resolver import Resolver
from rlx.config.settings import describe, validate
from rlx.config.sweeps import TuneConfig
from rlx.config.words import Command, key_of, parse_value
from rlx.errors import InputError
from rlx.system.console import ignore_broken_pipes
from rlx.system.signals import exit_on_stop_signals
from rlx.system.user_code import add_to_module_path

USAGE = """\
usage: rlx tune env=NAME algo=NAME [tune.KEY=value...] [key=value...] [--config-dir FOLDER]

Searches for settings, pausing the weak trials early. Then it trains the best ones and the defaults
on fresh seeds, and says whether the winner really is better. `rlx resume` continues it.

Every key of rlx train works. One value fixes a key, and several add it to the space:
  algo.gamma=0.99  algo.n_epochs=5,10,20  'algo.learning_rate=tag(log,interval(1e-5,1e-2))'

Options:
  parallel=auto                  Trials at a time: one for each core, and at most 8."""


def main(arguments: list[str]) -> int:
    """Run a search."""
    exit_on_help(arguments, "\n".join([USAGE, *describe(TuneConfig, "tune.")]))
    exit_on_stop_signals()
    ignore_broken_pipes()
    from rlx.sweeps.search import start_search

    add_to_module_path(os.getcwd())
    command = Command.parse(arguments, "tune")
    _refuse_train_options(command)
    tune_words = [word for word in command.overrides if key_of(word).startswith("tune.")]
    command.overrides[:] = [word for word in command.overrides if word not in tune_words]
    tune = {
        key_of(word).removeprefix("tune."): parse_value("key", word.partition("=")[2])
        for word in tune_words
    }
    resolver = Resolver(command)
    first_values = [value for word in command.overrides for value in resolver.choices(word)[:1]]
    resolved = resolver.resolve(first_values)
    if uses_optuna_sweeper(resolved.tree):
        tune.setdefault("space", [])  # A search file brings a space of its own.
    return start_search(command, resolver, resolved, validate(TuneConfig, tune, "tune."))


def _refuse_train_options(command: Command) -> None:
    for flag in command.flags:
        if flag not in ("--config-dir", "--config-name", "--multirun"):
            raise InputError(f"{flag} is for rlx train. Leave it out.")
    for key in map(key_of, command.overrides):
        if key == "hydra.run.dir":
            raise InputError("hydra.run.dir is for a single run. A search takes hydra.sweep.dir.")
        if key.startswith(("hydra.sweeper.", "hydra/sweeper/")):
            raise InputError(f"{key} is not a key of rlx tune. See rlx tune --help for its keys.")
