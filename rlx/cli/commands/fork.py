"""`rlx fork`."""

import os
import shlex
from pathlib import Path

from rlx.cli.arguments import exit_on_help, split_arguments
from rlx.config.composition import new_run_folder
from rlx.config.overrides import parse_value
from rlx.config.rules import warn_of_idle_keys
from rlx.config.validation import section, setting, validate
from rlx.errors import InputError
from rlx.launch.caller import Caller
from rlx.launch.ending import python_resume_call
from rlx.launch.forking import Fork
from rlx.launch.starting import check_startable, start, tune_process
from rlx.policies.loading import CHECKPOINT_HELP, CheckpointChoice
from rlx.runs.creation import folders_to_make, refuse_if_taken
from rlx.runs.folder import RunFolder, one_run, run_of_checkpoint
from rlx.runs.record import read_record
from rlx.system.console import print_result
from rlx.system.signals import exit_on_stop_signals
from rlx.system.user_code import add_to_module_path

USAGE = """\
usage: rlx fork RUN [checkpoint=latest|best|STEP] [hydra.run.dir=FOLDER] [key=value...]

Goes on from one of RUN's checkpoints in a new folder, with its optimiser, its replay buffer and
its curve so far. The keys are those of rlx train. checkpoint=0 runs it again from the start."""


@section
class ForkOptions:
    """The keys of `rlx fork` that are not those of a run."""

    checkpoint: CheckpointChoice = setting("latest", CHECKPOINT_HELP)


def main(arguments: list[str]) -> int:
    """Make a fork of a run, and train it."""
    exit_on_help(arguments, USAGE)
    exit_on_stop_signals()
    paths, texts = split_arguments(arguments, ["checkpoint", "hydra.run.dir"])
    if len(paths) == 1 and (home := run_of_checkpoint(paths[0])):
        texts.setdefault("checkpoint", paths[0].resolve().name)
        paths = [home.path]
    which = parse_value("checkpoint", texts.pop("checkpoint", "latest"))
    options = validate(ForkOptions, {"checkpoint": which})
    run = RunFolder(Path(texts.pop("hydra.run.dir", "") or new_run_folder()).absolute())
    fork = Fork.plan(RunFolder(one_run(paths).path.absolute()), options.checkpoint, texts)
    if (
        run.path.resolve().is_relative_to(fork.parent.path.resolve())
        and fork.parent.path != Path.cwd()
    ):
        raise InputError(f"{run.path} lies inside the parent. Choose another hydra.run.dir.")
    refuse_if_taken(run)
    record = read_record(fork.parent)
    add_to_module_path(record.working_dir)
    add_to_module_path(os.getcwd())
    warn_of_idle_keys(fork.config)
    tune_process(fork.config)
    fork.check_fit(check_startable(run, fork.config))
    caller = Caller(new_folders=folders_to_make(run))
    if not fork.config.hardware.dry_run:
        fork.create(run, shlex.join(["rlx", "fork", *arguments]))
    if record.python_callbacks:
        print_result(
            f"Its callbacks come from Python. Train it with: {python_resume_call(run, record)}"
        )
        return 0
    return start(run, fork.config, caller)
