"""What `eval` and `record` share: finding a run's policy."""

import os
from pathlib import Path
from typing import TYPE_CHECKING, Literal, NamedTuple

from rlx.config.schema import TrainConfig, parse_config
from rlx.config.validation import Count
from rlx.runs.checkpoints import choose_checkpoint, list_checkpoints
from rlx.runs.folder import PolicyFolder, RunFolder, one_run
from rlx.runs.record import read_record
from rlx.system.imports import look_for_modules_in

if TYPE_CHECKING:
    from rlx.agents.player import Player

Which = Literal["latest", "best"] | Count
WHICH_HELP = "latest, best (by evaluation), or a checkpoint's step."


class LoadedPolicy(NamedTuple):
    run: RunFolder
    config: TrainConfig
    step: int
    player: "Player"


def load_policy(paths: list[Path], which: str | int) -> LoadedPolicy:
    run = one_run(paths)
    record = read_record(run)
    config = parse_config(record.config)
    folder: PolicyFolder
    if which == "latest" and run.model.exists() and not list_checkpoints(run):
        folder, step = run, record.timesteps  # the checkpoints were deleted to save space
    else:
        folder = checkpoint = choose_checkpoint(run, which)
        step = checkpoint.step
    look_for_modules_in(record.working_dir)
    look_for_modules_in(os.getcwd())
    from rlx.agents.player import Player
    from rlx.agents.threads import use_threads

    use_threads(1)
    return LoadedPolicy(run, config, step, Player.load(folder, config.algo))
