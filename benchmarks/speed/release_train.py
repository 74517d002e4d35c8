"""`rlx train` of the release 03c3e24, under the stopwatch: release_train.py CASE"""

import sys

from speed.cases import CASES
from speed.stopwatch import pause_every

from rlx.cli.main import main

if __name__ == "__main__":
    case = CASES[sys.argv[1]]
    pause_every(case.window)
    # It has no recipes, so a case that it takes part in names all its values.
    overrides = [word for word in case.overrides if not word.startswith("recipe=")]
    sys.exit(main(["train", *overrides, "total_timesteps=1e7", "eval.episodes=0"]))
