"""A process that films one saved policy of a run, so that no fault in it can reach training."""

import sys
from pathlib import Path

from rlx.agents.player import Player
from rlx.agents.threads import use_threads
from rlx.config.schema import parse_config
from rlx.errors import RlxError
from rlx.evaluation.filming import film_episode
from rlx.runs.folder import PolicyFolder, RunFolder
from rlx.runs.record import read_record
from rlx.system.signals import ignore_stop_signals


def main(run: RunFolder, policy: PolicyFolder, video: Path) -> None:
    use_threads(1)
    config = parse_config(read_record(run).config)
    player = Player.load(policy, config.algo)
    # The trainer takes the folder's time stamp as this process's sign of life.
    policy.path.touch()
    film_episode(
        player,
        config.env,
        video,
        seed=config.seed,
        deterministic=config.eval.deterministic,
        max_steps=config.video.max_steps,
        on_step=policy.path.touch,
    )


if __name__ == "__main__":
    ignore_stop_signals()
    try:
        main(RunFolder(Path(sys.argv[1])), PolicyFolder(Path(sys.argv[2])), Path(sys.argv[3]))
    except RlxError as error:
        sys.exit(str(error))
