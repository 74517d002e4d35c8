"""Making all ranks take the update that one process would take from their batches joined."""

import contextlib
import functools
import math
from collections.abc import Iterator
from pathlib import Path
from typing import Any

import numpy as np
import torch
import torch.distributed as dist

from rlx.distributed.gradients import (
    apply_gradient,
    flat_buffers,
    intercepting,
    replaced,
    set_flat_buffers,
)
from rlx.distributed.local_sum import connect_locally
from rlx.distributed.strategy import KL_MARGIN, NO_TIMEOUT, PeerWaits, Strategy

# Above this, a ring repays its many messages, since each carries only a part.
_SMALL_BYTES = 1 << 19


class AllReduce(Strategy):
    """Ranks that train in step, and average their gradients."""

    def __init__(self, rank: int, size: int, store: Path, waits: PeerWaits, nodes: int = 1) -> None:
        self.rank, self.size = rank, size
        self._store, self._waits, self._nodes = store, waits, nodes
        self._gpus: Any = None  # NCCL's group

    def connect(self) -> None:
        with self._waits.on_peers():
            dist.init_process_group(
                "gloo",
                store=dist.FileStore(str(self._store), -1),
                rank=self.rank,
                world_size=self.size,
                timeout=NO_TIMEOUT,
            )
            self._local_sum = connect_locally(self.rank, self.size) if self._nodes == 1 else None

    def use_device(self, device: torch.device) -> None:
        if device.type == "cuda":
            with self._waits.on_peers():
                self._gpus = dist.new_group(backend="nccl", timeout=NO_TIMEOUT)

    def all_reduce(self, values: np.ndarray) -> np.ndarray:
        return self._sum_in_place(torch.tensor(values, dtype=torch.float64)).numpy()

    def any(self, *flags: bool) -> tuple[bool, ...]:
        return tuple((self.all_reduce(np.array(flags)) > 0).tolist())

    def broadcast_parameters(self, module: torch.nn.Module) -> None:
        with self._waits.on_peers():
            for tensor in module.state_dict().values():
                dense = tensor.cpu().contiguous()
                dist.broadcast(dense, 0)
                tensor.copy_(dense)

    def update(self, model: Any) -> None:
        if getattr(model, "takes_strategy", False):
            model.train(self)
            return
        with _pooling(model, self):
            model.train()
        if len(buffers := flat_buffers(model)):
            set_flat_buffers(model, self.all_reduce(buffers) / self.size)

    def average_gradient(self, gradient: torch.Tensor) -> torch.Tensor:
        return self._sum_in_place(gradient).div_(self.size)

    def _sum_in_place(self, tensor: torch.Tensor) -> torch.Tensor:
        with self._waits.on_peers():
            if tensor.is_cuda:
                dist.all_reduce(tensor, group=self._gpus)
                # NCCL only queues the sum. A later wait for it would pass for this rank's stall.
                torch.cuda.synchronize(tensor.device)
            elif tensor.nbytes > _SMALL_BYTES:
                dist.all_reduce(tensor)
            elif self._local_sum:
                self._local_sum(tensor.numpy())
            else:
                # In the same order, so that a run may resume exactly on other machines.
                parts = [torch.empty_like(tensor) for _ in range(self.size)]
                dist.all_gather(parts, tensor)
                tensor.copy_(functools.reduce(torch.add, parts))
        return tensor


@contextlib.contextmanager
def _pooling(model: Any, strategy: AllReduce) -> Iterator[None]:
    """Inside the block, SB3's `train` pools advantages, KL divergences and gradients."""
    max_norm, normalize = model.max_grad_norm, model.normalize_advantage
    target_kl = getattr(model, "target_kl", None)
    get_batches, evaluate_actions = model.rollout_buffer.get, model.policy.evaluate_actions
    batch: Any = None

    def batches(batch_size: int | None = None) -> Iterator[Any]:
        nonlocal batch
        for batch in get_batches(batch_size):
            yield _normalized(batch, strategy) if normalize else batch

    def evaluate_and_agree_on_kl(*arguments: Any, **masks: Any) -> Any:
        values, log_prob, entropy = evaluate_actions(*arguments, **masks)
        if target_kl is not None:
            log_ratio = _unpadded(log_prob.detach() - batch.old_log_prob, batch)
            own = (log_ratio.exp() - 1 - log_ratio).mean().item()
            too_far = (
                strategy.all_reduce(np.array([own]))[0] / strategy.size > KL_MARGIN * target_kl
            )
            # SB3 goes on to compare its own rank's value; this decides it for all ranks alike.
            model.target_kl = -math.inf if too_far else math.inf
        return values, log_prob, entropy

    def average_and_apply(gradient: torch.Tensor) -> None:
        apply_gradient(model, strategy.average_gradient(gradient), max_norm)

    with (
        replaced(model, normalize_advantage=False, target_kl=target_kl),
        replaced(model.rollout_buffer, get=batches),
        replaced(model.policy, evaluate_actions=evaluate_and_agree_on_kl),
        intercepting(model, average_and_apply),
    ):
        yield


def _normalized(batch: Any, strategy: Strategy) -> Any:
    own = _unpadded(batch.advantages, batch).double()
    count, total, squares = strategy.all_reduce(
        np.array([len(own), own.sum().item(), own.square().sum().item()])
    )
    mean = total / count
    std = math.sqrt(max(squares - count * mean**2, 0.0) / (count - 1))
    return batch._replace(advantages=(batch.advantages - mean) / (std + 1e-8))


def _unpadded(values: torch.Tensor, batch: Any) -> torch.Tensor:
    # A recurrent policy's minibatches are padded.
    return values[batch.mask > 0] if hasattr(batch, "mask") else values
