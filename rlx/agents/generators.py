"""The random generators that SB3 draws from."""

import contextlib
import random
from collections.abc import Iterator
from typing import Any

import numpy as np
import torch
from stable_baselines3.common.base_class import BaseAlgorithm


def generator_states(model: BaseAlgorithm) -> dict[str, Any]:
    on_gpu = model.device.type == "cuda"
    return {
        "python": random.getstate(),
        "numpy": np.random.get_state(),
        "torch": torch.get_rng_state(),
        "cuda": torch.cuda.get_rng_state(model.device) if on_gpu else None,
        "actions": model.action_space.np_random.bit_generator.state,
    }


def restore_generators(model: BaseAlgorithm, states: dict[str, Any]) -> None:
    random.setstate(states["python"])
    np.random.set_state(states["numpy"])
    torch.set_rng_state(states["torch"].cpu())
    if states["cuda"] is not None and model.device.type == "cuda":
        torch.cuda.set_rng_state(states["cuda"].cpu(), model.device)
    model.action_space.np_random.bit_generator.state = states["actions"]


def seed_generators(model: BaseAlgorithm, *keys: int) -> None:
    model.set_random_seed(int(np.random.SeedSequence(keys).generate_state(1)[0] >> 1))


@contextlib.contextmanager
def own_generators(model: BaseAlgorithm, seed: int) -> Iterator[None]:
    """Inside the block the generators start from `seed`; training never notices."""
    states = generator_states(model)
    seed_generators(model, seed)
    try:
        yield
    finally:
        restore_generators(model, states)
