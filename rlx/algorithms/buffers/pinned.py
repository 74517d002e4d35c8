"""Buffers that send batches to a GPU through pinned memory. Untested on a real one."""

import numpy as np
import torch
from stable_baselines3.common.buffers import BaseBuffer, ReplayBuffer, RolloutBuffer


class PinnedTransfer(BaseBuffer):
    """A mixin for a buffer whose minibatches go to the GPU through pinned memory."""

    def to_torch(self, array: np.ndarray, copy: bool = True) -> torch.Tensor:
        """Images travel as uint8, and the host does not wait for them to arrive."""
        if self.device.type != "cuda":
            return super().to_torch(array, copy)
        return torch.as_tensor(array).pin_memory().to(self.device, non_blocking=True)


class PinnedRolloutBuffer(PinnedTransfer, RolloutBuffer):
    """SB3's rollout buffer, with pinned transfers."""


class PinnedReplayBuffer(PinnedTransfer, ReplayBuffer):
    """SB3's replay buffer, with pinned transfers."""

    append_only = True
