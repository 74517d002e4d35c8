"""Algorithms, networks and a replay buffer that SB3 lacks, in plain torch and in SB3's style.

Configurations and saved models name these by import path, so they never move.
"""

from rlx.agents.prioritized_replay import PrioritizedReplayBuffer
from rlx.agents.rainbow import Rainbow
from rlx.agents.xqc import XQC

__all__ = ["XQC", "PrioritizedReplayBuffer", "Rainbow"]
