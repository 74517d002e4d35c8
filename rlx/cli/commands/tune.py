"""The `rlx tune` command."""

import os

from rlx.cli.arguments import exit_on_help
from rlx.config.settings import describe
from rlx.config.sweeps import TuneConfig
from rlx.config.words import Command
from rlx.system.console import ignore_broken_pipes
from rlx.system.signals import exit_on_stop_signals
from rlx.system.user_code import add_to_module_path

USAGE = """\
usage: rlx tune env=NAME algo=NAME [tune.KEY=value...] [key=value...] [--config-dir FOLDER]

Searches for settings around the recipe's, and races the best on further seeds. Then it trains the
winner and the defaults on fresh seeds, and says which is better. `rlx resume` continues it.

Every key of rlx train works. One value fixes a key, and several add it to the space:
  algo.gamma=0.99  algo.n_epochs=5,10,20  'algo.learning_rate=tag(log,interval(1e-5,1e-2))'

Options:
  parallel=auto                  Trials at a time: one for each core, and at most 8."""


def main(arguments: list[str]) -> int:
    """Run a search."""
    exit_on_help(arguments, "\n".join([USAGE, *describe(TuneConfig, "tune.")]))
    exit_on_stop_signals()
    ignore_broken_pipes()
    from rlx.api.sweeping import run_search

    add_to_module_path(os.getcwd())
    _, exit_code = run_search(Command.parse(arguments, "tune"))
    return exit_code
