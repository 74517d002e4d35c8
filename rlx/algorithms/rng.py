"""The random generators that SB3 draws from."""

import contextlib
import random
import zlib
from collections.abc import Iterator
from typing import Any

import numpy as np
import torch
from stable_baselines3.common.base_class import BaseAlgorithm


def rng_state(model: BaseAlgorithm) -> dict[str, Any]:
    """Return a copy of the state of every generator that the model draws from."""
    state = {
        "python": random.getstate(),
        "numpy": np.random.get_state(),
        "torch": torch.get_rng_state(),
        "actions": model.action_space.np_random.bit_generator.state,
    }
    if (device := model.device).type != "cpu":
        state[device.type] = torch.get_device_module(device).get_rng_state(device)
    return state


def set_rng_state(model: BaseAlgorithm, state: dict[str, Any]) -> None:
    """Restore what `rng_state` returned."""
    random.setstate(state["python"])
    np.random.set_state(state["numpy"])
    torch.set_rng_state(state["torch"])
    model.action_space.np_random.bit_generator.state = state["actions"]
    if (device := model.device).type == "cpu":
        return
    accelerator = torch.get_device_module(device)
    if state.get(device.type) is None:
        # The state comes from another device. The run's seed would give all ranks the same draws.
        accelerator.manual_seed(zlib.crc32(state["torch"].numpy().tobytes()))
    else:
        accelerator.set_rng_state(state[device.type], device)


def seed_rng(model: BaseAlgorithm, *keys: int) -> None:
    """Seed every generator that the model draws from, with a seed made of `keys`."""
    model.set_random_seed(int(np.random.SeedSequence(keys).generate_state(1)[0] >> 1))


@contextlib.contextmanager
def seeded_rng(model: BaseAlgorithm, seed: int) -> Iterator[None]:
    """Seed the generators inside the block, and restore them after it."""
    state = rng_state(model)
    seed_rng(model, seed)
    try:
        yield
    finally:
        set_rng_state(model, state)


@contextlib.contextmanager
def preserved_rng() -> Iterator[None]:
    """Restore the global generators after the block. Building an SB3 model seeds them all."""
    python, numpy = random.getstate(), np.random.get_state()
    gpus = range(torch.cuda.device_count()) if torch.cuda.is_initialized() else []
    try:
        with torch.random.fork_rng(gpus):
            yield
    finally:
        random.setstate(python)
        np.random.set_state(numpy)
