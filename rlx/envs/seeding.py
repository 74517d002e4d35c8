"""The randomness of environments: their seeds, and their private global generators.

Many environments draw from `random`, `np.random` or torch. If the copies shared those generators
with each other and with the agent, their episodes would depend on which process each copy is in.
"""

import contextlib
import ctypes
import random
import sys
from collections.abc import Iterator
from functools import cache
from types import ModuleType
from typing import Any

import numpy as np
from numpy.random.mtrand import get_bit_generator, set_bit_generator

from rlx.system.user_code import code_objects, user_modules

# ALE takes 31-bit seeds. Training uses the lower half of them, and evaluation the upper half.
_HALF = 2**30


def training_seed(run_seed: int, number: int) -> int:
    """Return the run's training seed of that number. Neighbouring run seeds start far apart."""
    return (_hashed(run_seed) + number) % _HALF


def evaluation_seed(run_seed: int, episode: int) -> int:
    """Return the seed of an evaluation episode, which no training episode has."""
    return _HALF + (_hashed(run_seed) + episode) % _HALF


def construction_seed(seed: int) -> int:
    """Return the seed for an environment's constructor, which no episode has."""
    return 2 * _HALF + seed


@cache
def _hashed(run_seed: int) -> int:
    return int(np.random.SeedSequence(run_seed).generate_state(1)[0])


def uses_torch(classes: list[type]) -> bool:
    """Return whether the classes or their modules name torch, whose generator is slow to swap."""
    in_scope = [value for module in user_modules(classes) for value in vars(module).values()]
    names = {value.__name__ for value in in_scope if isinstance(value, ModuleType)}
    # A method may import torch itself, and a notebook's class has no module to look into.
    names |= {name for cls in classes for code in code_objects(cls) for name in code.co_names}
    return not names.isdisjoint(["torch", "th"])


def _torch_generators() -> tuple[Any, ...]:
    """Return torch's global generators: the CPU's, and each GPU's once CUDA has started."""
    torch = sys.modules.get("torch")
    return (torch.default_generator, *torch.cuda.default_generators) if torch else ()


def _state_memory(generator: random.Random) -> memoryview:
    """Return the memory that holds a Python generator's state. It is valid while that lives.

    Copying it takes a thirtieth of the time of `setstate`, which costs as much as a cheap step.
    """
    start, end = object.__basicsize__, random.Random.__mro__[1].__basicsize__
    return memoryview((ctypes.c_char * (end - start)).from_address(id(generator) + start)).cast("B")


_GLOBAL_GENERATOR: random.Random = random.seed.__self__  # type: ignore[attr-defined]
_GLOBAL_STATE = _state_memory(_GLOBAL_GENERATOR)


class EnvRng:
    """One environment's state of the global generators, which a `with` block swaps in.

    The block does not restore the caller's state. `PreservedRng` does that, once for many blocks.
    """

    def __init__(self, seed: int, *, with_torch: bool) -> None:
        self._python = random.Random(seed)
        self._save_python_state()
        self._numpy = np.random.MT19937(seed)
        self._seed, self._with_torch = seed, with_torch
        self._torch_states: list[Any] = []

    def __enter__(self) -> None:
        _GLOBAL_STATE[:], _GLOBAL_GENERATOR.gauss_next = self._python_state, None  # type: ignore[attr-defined]
        set_bit_generator(self._numpy)
        if self._with_torch:
            for number, generator in enumerate(_torch_generators()):
                if number < len(self._torch_states):
                    generator.set_state(self._torch_states[number])
                else:
                    generator.manual_seed(self._seed)

    def __exit__(self, *_: object) -> None:
        # One draw shows whether the block has drawn at all. If so, the next gets a new seed.
        if random.getrandbits(64) != self._next_draw:
            self._python.seed(random.getrandbits(64))
            self._save_python_state()
        if self._with_torch:
            self._torch_states = [generator.get_state() for generator in _torch_generators()]

    def state_dict(self) -> dict[str, Any]:
        """Return the generators. They go on changing, so pickle them at once."""
        python = random.Random()
        _state_memory(python)[:] = self._python_state
        return {"python": python.getstate(), "numpy": self._numpy, "torch": self._torch_states}

    def load_state_dict(self, state: dict[str, Any]) -> None:
        """Restore what `state_dict` returned."""
        self._python.setstate(state["python"])
        self._save_python_state()
        self._numpy, self._torch_states = state["numpy"], state["torch"]

    def _save_python_state(self) -> None:
        self._python_state = _state_memory(self._python).tobytes()
        self._next_draw = self._python.getrandbits(64)


class PreservedRng:
    """Restores the caller's global generators at the end of a `with` block. It can be reused.

    Without `in_full`, it skips two things that are slow to read, and that SB3 uses only for action
    noise: Python's generator, and the spare value that NumPy keeps from a pair of normal draws.
    """

    def __init__(self, *, with_torch: bool) -> None:
        self.in_full = True
        self._with_torch = with_torch

    def __enter__(self) -> None:
        self._python_state = random.getstate() if self.in_full else None
        self._numpy = get_bit_generator()
        self._numpy_state: Any = np.random.get_state(legacy=False) if self.in_full else None
        if self._with_torch:
            self._torch_states = [(each, each.get_state()) for each in _torch_generators()]

    def __exit__(self, *_: object) -> None:
        if self._python_state:
            random.setstate(self._python_state)
        set_bit_generator(self._numpy)
        if self._numpy_state and self._numpy_state["has_gauss"]:
            np.random.set_state(self._numpy_state)
        if self._with_torch:
            for generator, state in self._torch_states:
                generator.set_state(state)


@contextlib.contextmanager
def seeded_global_rng(seed: int) -> Iterator[None]:
    """Seed all global generators inside the block, and restore them after it."""
    with PreservedRng(with_torch=True), EnvRng(seed, with_torch=True):
        yield
