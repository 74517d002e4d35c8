"""Distributions of returns on a fixed grid of atoms (Bellemare et al., 2017, arXiv 1707.06887)."""

import numpy as np
import torch
from stable_baselines3.common.buffers import ReplayBuffer
from stable_baselines3.common.off_policy_algorithm import OffPolicyAlgorithm
from torch import Tensor, nn

# The largest return so far takes at most this share of the support, so that a better one fits too.
_LARGEST_SHARE = 0.8
# Fitting the scale reads the whole replay buffer, so a larger buffer is read less often.
_FIT_INTERVAL, _TRANSITIONS_PER_INTERVAL = 100, 10_000


class Support(nn.Module):
    """Evenly spaced atoms from `-v_max` to `v_max`, and the scale that keeps returns among them.

    Attributes:
        atoms: The returns to which a distribution gives probabilities.
        reward_scale: Rewards are divided by this. It is 0 until a reward has been seen.
    """

    atoms: Tensor
    reward_scale: Tensor

    def __init__(self, n_atoms: int, v_max: float) -> None:
        super().__init__()
        self.register_buffer("atoms", torch.linspace(-v_max, v_max, n_atoms))
        self.register_buffer("reward_scale", torch.zeros(()))

    def mean(self, logits: Tensor) -> Tensor:
        """Return the expected value of each distribution, which lies along the last axis."""
        return logits.softmax(dim=-1) @ self.atoms

    def project(self, probabilities: Tensor, rewards: Tensor, discounts: Tensor) -> Tensor:
        """Return the distribution of `rewards + discounts * Z` on the atoms.

        `probabilities` is that of Z, with a row for each sample. The others have one column. A
        value between two atoms is shared by them, so that the mean stays the same. A value beyond
        the ends goes to the last atom.
        """
        atoms, last = self.atoms, len(self.atoms) - 1
        values = rewards + discounts * atoms
        positions = ((values - atoms[0]) * (last / (atoms[-1] - atoms[0]))).clamp(0, last)
        # A NaN must not become an index. It reaches the result through `upper_shares`.
        lower = positions.nan_to_num().floor().clamp(max=last - 1)
        upper_shares = probabilities * (positions - lower)
        projected = torch.zeros_like(probabilities)
        projected.scatter_add_(1, lower.long(), probabilities - upper_shares)
        return projected.scatter_add_(1, lower.long() + 1, upper_shares)

    def fit_reward_scale(self, model: OffPolicyAlgorithm) -> float:
        """Return the number by which to divide the rewards in the model's next gradient step.

        That is the deviation of the returns in the replay buffer, or more if the largest return
        would not fit the atoms. It never shrinks, since the values learnt so far depend on it.
        """
        normalizer, buffer = model.get_vec_normalize_env(), model.replay_buffer
        if normalizer is not None and normalizer.norm_reward:
            return 1.0  # The rewards are scaled already.
        assert buffer is not None
        interval = _FIT_INTERVAL * (1 + buffer.size() * buffer.n_envs // _TRANSITIONS_PER_INTERVAL)
        if model._n_updates % interval == 0:
            returns = discounted_returns(buffer, model.gamma)
            largest_allowed = _LARGEST_SHARE * self.atoms[-1].item()
            scale = max(returns.std(), np.abs(returns).max() / largest_allowed)
            self.reward_scale.clamp_(min=float(scale))
        return self.reward_scale.item() or 1.0


def discounted_returns(buffer: ReplayBuffer, gamma: float) -> np.ndarray:
    """Return the discounted sum of the rewards from each stored step on, oldest step first.

    Only a termination ends a sum. At a time limit it goes on into the next episode, because a value
    function also looks beyond that limit.
    """
    rows = np.arange(buffer.pos - buffer.size(), buffer.pos)
    returns = buffer.rewards[rows].astype(float)
    discounts = gamma * (1 - buffer.dones[rows] * (1 - buffer.timeouts[rows])).astype(float)
    # Each pass doubles the number of steps in every sum.
    span = 1
    while span < len(returns):
        returns[:-span] += discounts[:-span] * returns[span:]
        discounts[:-span] *= discounts[span:]
        span *= 2
    return returns


def cross_entropy(logits: Tensor, targets: Tensor) -> Tensor:
    """Return the loss of each distribution, which lies along the last axis."""
    return -(targets * logits.log_softmax(dim=-1)).sum(dim=-1)
