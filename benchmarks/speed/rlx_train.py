"""`rlx train` itself, under the stopwatch: rlx_train.py CASE [key=value...]"""

import sys

from speed.cases import CASES
from speed.stopwatch import pause_rlx_every

from rlx.cli.main import main

if __name__ == "__main__":
    case = CASES[sys.argv[1]]
    pause_rlx_every(case.window)
    overrides = [*case.overrides, "total_timesteps=1e7", "eval.episodes=0", *sys.argv[2:]]
    sys.exit(main(["train", *overrides]))
