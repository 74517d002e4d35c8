"""Buffers that send batches to a GPU through pinned memory. Not yet run on a GPU."""

import numpy as np
import torch
from stable_baselines3.common.buffers import BaseBuffer, ReplayBuffer, RolloutBuffer


class PinnedTransfer(BaseBuffer):
    def to_torch(self, array: np.ndarray, copy: bool = True) -> torch.Tensor:
        """Images travel as uint8, and the host does not wait for them to arrive."""
        if self.device.type != "cuda":
            return super().to_torch(array, copy)
        return torch.as_tensor(array).pin_memory().to(self.device, non_blocking=True)


class PinnedRolloutBuffer(PinnedTransfer, RolloutBuffer):
    pass


class PinnedReplayBuffer(PinnedTransfer, ReplayBuffer):
    append_only = True
