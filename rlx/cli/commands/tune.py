"""`rlx tune`."""

import os

from rlx.cli.arguments import exit_on_help
from rlx.config.composition import composing
from rlx.config.hydra_command import HydraCommand
from rlx.config.overrides import key_of, parse_value
from rlx.config.sweeps import TuneConfig, asks_for_search
from rlx.config.validation import describe, validate
from rlx.errors import InputError
from rlx.system.imports import look_for_modules_in
from rlx.system.signals import exit_on_stop_signals
from rlx.system.streams import outlive_readers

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
    outlive_readers()
    from rlx.sweeps.tuning.starting import start_search

    look_for_modules_in(os.getcwd())
    command = HydraCommand.parse(arguments, "tune")
    for flag in command.flags.keys() - {"--config-dir", "--config-name", "--multirun"}:
        raise InputError(f"{flag} is for rlx train. Leave it out.")
    own = [word for word in command.overrides if key_of(word).startswith("tune.")]
    keys = {key_of(word)[5:]: parse_value("key", word.partition("=")[2]) for word in own}
    command.overrides[:] = [word for word in command.overrides if word not in own]
    for word in command.overrides:
        if key_of(word) == "hydra.run.dir":
            raise InputError("hydra.run.dir is for a single run. A search takes hydra.sweep.dir.")
        if key_of(word).startswith(("hydra.sweeper.", "hydra/sweeper/")):
            raise InputError(f"{word} is for rlx train -m. See rlx tune --help for its own keys.")
    with composing(command.config_name, command.flags.get("--config-dir")) as composer:
        first = [word for each in command.overrides for word in composer.choices(each)[:1]]
        composed = composer.compose(first)
        # A search file brings a space of its own.
        keys = ({"space": []} if asks_for_search(composed) else {}) | keys
        return start_search(command, composer, composed, validate(TuneConfig, keys, "tune."))
