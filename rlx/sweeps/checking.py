"""Building each configuration's environment and model, before a sweep starts.

That happens in a child, so that the sweep's own process loads neither torch nor users' code.
"""

import json
import logging
import pickle
import re
import sys
import tempfile
from collections.abc import Mapping, Sequence
from pathlib import Path

from rlx.config.environments import SUCCESS_KEY
from rlx.config.schema import parse_config
from rlx.config.secrets import held_variables
from rlx.config.validation import flatten
from rlx.envs.checks.quick import with_success_column
from rlx.errors import InputError, RunError
from rlx.launch.starting import check_new_run
from rlx.runs.folder import RunFolder, SweepFolder
from rlx.runs.sweep import Job
from rlx.system.children import describe_exit, guarding_descendants
from rlx.system.console import log_to_console, redacting_traceback
from rlx.system.fork_server import ForkServer
from rlx.system.redaction import redacted

_MOST_PROBLEMS = 5
_MANY = 50
_NOT_BUILT = re.compile(r"seed|name|tags|(checkpoint|stop|video)\..*|eval\.(every|episodes)")
_COUNTS = (
    "n_epochs",
    "gradient_steps",
    "learning_starts",
    "target_update_interval",
    "policy_delay",
)

log = logging.getLogger(__name__)


def refuse(problems: Sequence[str]) -> None:
    """Raise if there are any."""
    if problems:
        more = len(problems) - _MOST_PROBLEMS
        lines = [*problems[:_MOST_PROBLEMS], *[f"... and {more} more."] * (more > 0)]
        raise InputError("\n".join(["Nothing was started.", *lines]))


def check_jobs(
    server: ForkServer,
    sweep: SweepFolder,
    jobs: Mapping[str, Job],
    *,
    needs_success: bool = False,
    is_remote: bool = False,
) -> None:
    """Raise unless all the jobs can start. Each is given under what a message calls it."""
    distinct: dict[str, tuple[str, Job]] = {}
    for label, job in jobs.items():
        distinct.setdefault(_structure(job), (label, job))
    if len(distinct) >= _MANY:
        log.info("Checking %s configurations.", f"{len(distinct):,}")
    with tempfile.TemporaryDirectory() as scratch:
        exchange = Path(scratch, "jobs")
        exchange.write_bytes(pickle.dumps((dict(distinct.values()), needs_success, is_remote)))
        check = server.start_module(__name__, [sweep.path, exchange], held_variables())
        if code := check.wait():
            raise RunError(f"Nothing was started: the check of the jobs {describe_exit(code)}.")
        refuse(pickle.loads(exchange.read_bytes()))


def _structure(job: Job) -> str:
    """The settings that could fail a check. The schema alone judges SB3's rates and intervals."""
    values, algo = flatten(job.config), job.config["algo"]
    idle = [key for key in values if _NOT_BUILT.fullmatch(key)]
    if not algo["_target_"]:
        idle += [f"algo.{key}" for key in algo if isinstance(algo[key], float) or key in _COUNTS]
    return json.dumps(values | dict.fromkeys(idle, ""))


def _check(run: RunFolder, job: Job, needs_success: bool, is_remote: bool) -> None:
    config = check_new_run(run, parse_config(job.config), job.overrides, is_remote=is_remote)
    if needs_success and SUCCESS_KEY not in with_success_column(config).env.info_keys:
        raise InputError(
            f"tune.score=success needs {SUCCESS_KEY} in info, and {config.env.name} gave none in "
            f"a short trial. If it comes later, add env.info_keys=[{SUCCESS_KEY}]."
        )


def main() -> None:
    """Replace the jobs in the file that the command line names with their problems."""
    from rlx.algorithms.threads import use_threads

    log_to_console()
    sweep, exchange = map(Path, sys.argv[1:])
    (jobs, *options), problems = pickle.loads(exchange.read_bytes()), []
    with redacting_traceback(), guarding_descendants(), use_threads(1):
        for label, job in jobs.items():
            try:
                _check(RunFolder(sweep / job.folder), job, *options)
            except InputError as error:
                problems.append(redacted(f"{label}: {error}"))
    exchange.write_bytes(pickle.dumps(problems))


if __name__ == "__main__":
    main()
