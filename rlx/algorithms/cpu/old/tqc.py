"""TQC's update, without autograd."""

import numpy as np
from sb3_contrib import TQC

from rlx.algorithms.cpu.old.networks.critics import Critics
from rlx.algorithms.cpu.old.networks.observations import Observations
from rlx.algorithms.cpu.old.networks.quantiles import quantile_loss
from rlx.algorithms.cpu.old.sac import SoftActorCritic


class FastTQC(SoftActorCritic, TQC):
    """TQC with a hand-written update: SAC with critics that give quantiles."""

    def _pessimistic(self, values: np.ndarray) -> np.ndarray:
        pooled = np.sort(np.concatenate(values, axis=1), axis=1)
        return pooled[:, : pooled.shape[1] - self.top_quantiles_to_drop_per_net * len(values)]

    def _critic_loss(self, values: np.ndarray, targets: np.ndarray) -> tuple[float, np.ndarray]:
        return quantile_loss(values, targets)

    def _objective(
        self, critics: Critics, observations: Observations, actions: np.ndarray
    ) -> tuple[float, np.ndarray]:
        return critics.mean(observations, actions)
