"""What `eval` and `record` share: finding a run's policy."""

import os
from pathlib import Path
from typing import TYPE_CHECKING, Literal, NamedTuple

from rlx.config.schema import TrainConfig, parse_config
from rlx.config.validation import Count
from rlx.runs.checkpoints import choose_checkpoint, list_checkpoints
from rlx.runs.folder import PolicyFolder, RunFolder, is_checkpoint, one_run, run_of_checkpoint
from rlx.runs.record import read_record
from rlx.system.imports import look_for_modules_in

if TYPE_CHECKING:
    from rlx.algorithms.policy import Policy

Which = Literal["latest", "best"] | Count
WHICH_HELP = "latest, best (by evaluation), or a checkpoint's step."


class LoadedPolicy(NamedTuple):
    """A saved policy, with the run and the step that it comes from."""

    run: RunFolder
    config: TrainConfig
    step: int
    policy: "Policy"


def load_policy(paths: list[Path], which: str | int) -> LoadedPolicy:
    """Load the policy that a command's paths and `checkpoint=` name."""
    folder: PolicyFolder
    if len(paths) == 1 and is_checkpoint(paths[0]):
        folder, home = PolicyFolder(paths[0]), run_of_checkpoint(paths[0])
        if home and home.exists():
            return load_policy([home.path], int(paths[0].resolve().name))
        # A checkpoint on its own has a spare record, and its model knows its step.
        run, step = RunFolder(paths[0]), None
        record = read_record(run)
    else:
        run = one_run(paths)
        record = read_record(run)
        if which == "latest" and run.model.exists() and not list_checkpoints(run):
            folder, step = run, record.timesteps  # the checkpoints were deleted to save space
        else:
            folder = checkpoint = choose_checkpoint(run, which)
            step = checkpoint.step
    config = parse_config(record.config)
    look_for_modules_in(record.working_dir)
    look_for_modules_in(os.getcwd())
    from rlx.algorithms.policy import Policy

    policy = Policy.load(folder, config.algo)
    return LoadedPolicy(run, config, policy.model.num_timesteps if step is None else step, policy)
