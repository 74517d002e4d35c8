"""`rlx sync`: send runs to W&B or MLflow after training."""

import logging
from typing import Any

from rlx.cli.arguments import exit_on_help, split_arguments
from rlx.config import resolve
from rlx.errors import InputError
from rlx.runs.folder import find_runs, refuse_checkpoints
from rlx.runs.run import Run
from rlx.system.console import print_result, short_path
from rlx.trackers.mirror import Mirror, check_installed, summarize_error

USAGE = """\
usage: rlx sync PATH... [logger=wandb|mlflow] [logger.NAME.KEY=value...]

Sends the runs under each PATH to their trackers, or to those that are named. A tracker gets only
what it lacks, so this can be repeated. `rlx train --help` lists the keys."""

log = logging.getLogger(__name__)


def main(arguments: list[str]) -> int:
    """Send runs to trackers."""
    exit_on_help(arguments, USAGE)
    paths, texts = split_arguments(arguments, ["logger"])
    for key in texts:
        if key.partition(".")[0] != "logger":
            raise InputError(f"Unknown key {key}. rlx sync takes logger= and logger.NAME.KEY=.")
    refuse_checkpoints(paths)
    runs = [Run.open(run.path.absolute()) for path in paths for run in find_runs(path)]
    if not runs:
        raise InputError("Name a run, or a folder of them. `rlx status` lists the runs.")
    words = [f"{key}={text}" for key, text in texts.items()]
    trackers = {run: resolve(words, saved=run.config).logger for run in runs}
    if not any(trackers.values()):
        raise InputError("No tracker was chosen in training. Add logger=wandb or logger=mlflow.")
    check_installed({name for chosen in trackers.values() for name in chosen})
    sent = [_send(run, name, keys) for run in runs for name, keys in trackers[run].items()]
    return 0 if all(sent) else 1


def _send(run: Run, name: str, keys: dict[str, Any]) -> bool:
    """Send one run to one tracker, and return True if that succeeded."""
    try:
        with Mirror(run.reload(), name, keys) as mirror:
            address = mirror.finish(run.state)
    except Exception as error:
        log.error("%s was not sent to %s: %s.", short_path(run.path), name, summarize_error(error))
        return False
    print_result(f"{short_path(run.path)}: {address}")
    return True
