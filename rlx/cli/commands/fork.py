"""`rlx fork`: continue from a run's checkpoint in a new folder."""

import shlex

from rlx.api.training import create_fork
from rlx.cli.arguments import exit_on_help, split_arguments
from rlx.launch.messages import python_resume_call
from rlx.launch.start import start
from rlx.runs.folder import one_run, run_of_checkpoint
from rlx.runs.run import Run
from rlx.system.console import print_result
from rlx.system.signals import exit_on_stop_signals

USAGE = """\
usage: rlx fork RUN [checkpoint=latest|best|STEP] [hydra.run.dir=FOLDER] [key=value...]

Goes on from one of RUN's checkpoints in a new folder, with its optimiser, its replay buffer and
its curve so far. The keys are those of rlx train. checkpoint=0 runs it again from the start."""


def main(arguments: list[str]) -> int:
    """Make a fork of a run, and train it."""
    exit_on_help(arguments, USAGE)
    exit_on_stop_signals()
    paths, texts = split_arguments(arguments, ["checkpoint", "hydra.run.dir"])
    if len(paths) == 1 and (run := run_of_checkpoint(paths[0])):
        texts.setdefault("checkpoint", paths[0].resolve().name)
        paths = [run.path]
    parent = Run.open(one_run(paths).path.absolute())
    launch = create_fork(parent, texts, shlex.join(["rlx", "fork", *arguments]))
    if parent.record.python_callbacks:
        call = python_resume_call(launch.run)
        print_result(f"Its callbacks come from Python. Train it with: {call}")
        return 0
    return start(launch)
