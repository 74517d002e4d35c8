"""Strategies: how a rank turns experience into updates, alone or in step with other ranks.

The strategies of a parameter server and its workers are in parameter_server.py.
"""

from abc import ABC, abstractmethod

from rlx.algorithms.agent import Agent
from rlx.algorithms.rng import seed_rng
from rlx.distributed import statistics
from rlx.training.context import RankContext
from rlx.training.envs import Envs, LocalEnvs


class Strategy(ABC):
    """The two halves of an iteration, as one rank takes them."""

    envs: Envs
    # Iterations follow one another for up to this long before hooks and checkpoints get a turn.
    burst_seconds = 0.0

    @abstractmethod
    def collect(self) -> bool:
        """Gather the experience for one update. Return False if the run is to finish instead."""

    @abstractmethod
    def update(self) -> None:
        """Learn from what `collect` has gathered."""

    def end_training(self) -> None:  # noqa: B027
        """Do what is due after the last iteration."""


class SingleProcess(Strategy):
    """One process that steps its own environments and updates its own agent."""

    envs: LocalEnvs
    burst_seconds = 0.05

    def __init__(self, context: RankContext, agent: Agent, envs: LocalEnvs) -> None:
        self.context, self.agent, self.envs = context, agent, envs

    def start_episodes(self) -> None:
        """Start new episodes at the current step, with seeds that no earlier episode has had."""
        rank, step = self.context.rank, self.envs.global_step
        self.envs.tracker.skip_seeds(step)
        if rank or step:
            seed_rng(self.agent.model, self.context.config.seed, rank, step)
        self.agent.reset_episodes()

    def synchronize(self) -> None:
        """Bring the ranks into the same state before the first iteration."""

    def collect(self) -> bool:
        return self.agent.collect()

    def update(self) -> None:
        self.agent.update()


class AllReduce(SingleProcess):
    """One of several ranks that train in step.

    The agent averages its gradients over its process group. The strategy keeps the schedules and
    the normaliser's statistics the same on all ranks.
    """

    # The ranks' clocks differ, so they would disagree on the length of a burst.
    burst_seconds = 0.0
    # The statistics on which all ranks last agreed.
    _shared_moments: list[statistics.Moments]
    _has_new_episodes = False

    def start_episodes(self) -> None:
        # A reset adds the first observations to this rank's statistics.
        self._shared_moments = statistics.moments(self.agent.normalizer)
        self._has_new_episodes = True
        super().start_episodes()

    def synchronize(self) -> None:
        if not self._has_new_episodes:
            self._shared_moments = statistics.moments(self.agent.normalizer)
        self.agent.group.broadcast_parameters(self.agent.policy)
        if self.agent.group.any(self._has_new_episodes)[0]:
            self._share_statistics()

    def collect(self) -> bool:
        self.agent.collect()
        self.envs.share_reset_steps(self.agent.group)
        self.agent.set_global_step(self.envs.global_step)
        return True

    def update(self) -> None:
        self.agent.update()
        self._share_statistics()

    def _share_statistics(self) -> None:
        if (normalizer := self.agent.normalizer) is None:
            return
        shared = self._shared_moments
        sums = statistics.sums_since(shared, statistics.moments(normalizer))
        self._shared_moments = statistics.add_sums(
            shared, shared, self.agent.group.all_reduce(sums)
        )
        statistics.set_moments(normalizer, self._shared_moments)
