"""A process that records one saved policy of a run, so that no fault in it can reach training."""

import dataclasses
import os
import sys
from pathlib import Path

from rlx.algorithms.threads import use_threads
from rlx.errors import RlxError
from rlx.evaluation.video.recording import record_episode
from rlx.policies.files import PolicyFiles
from rlx.policies.loading import SavedPolicy
from rlx.runs.folder import PolicyFolder, RunFolder
from rlx.runs.record import read_config
from rlx.system.signals import ignore_stop_signals


def main(run: RunFolder, folder: PolicyFolder, video: Path) -> None:
    """Record the policy in `folder` under the run's settings."""
    config = read_config(run)
    files = dataclasses.replace(PolicyFiles.in_folder(folder), source=run)
    policy = SavedPolicy(files, config, os.getcwd()).load()
    # The trainer takes the folder's time stamp as this process's sign of life.
    folder.path.touch()
    record_episode(
        policy,
        config,
        video,
        seed=config.seed,
        deterministic=config.eval.deterministic,
        max_steps=config.video.max_steps,
        on_step=folder.path.touch,
    )


if __name__ == "__main__":
    ignore_stop_signals()
    try:
        with use_threads(1):
            main(RunFolder(Path(sys.argv[1])), PolicyFolder(Path(sys.argv[2])), Path(sys.argv[3]))
    except RlxError as error:
        print(error, file=sys.stderr, flush=True)
        # Unloading torch can take seconds, which the trainer would take for a hang.
        os._exit(1)
