"""A private state of the global random generators for each environment.

Many environments draw from `random`, `np.random` or torch. Left to share those with each other and
with the agent, their episodes would depend on which process each of them is in.
"""

import contextlib
import random
import sys
from collections.abc import Iterator
from typing import Any

import numpy as np
from numpy.random.mtrand import get_bit_generator, set_bit_generator


class GlobalRng:
    """One environment's state of the global generators, which a `with` block swaps in.

    It does not put back what they were before: `preserved_global_rng` does, for many at once.
    """

    def __init__(self, seed: int, *, with_torch: bool) -> None:
        self._python = random.Random(seed)
        self._note_python_state()
        self._numpy = np.random.MT19937(seed)
        self._torch = sys.modules.get("torch") if with_torch else None
        if self._torch:
            self._torch_state = self._torch.Generator().manual_seed(seed).get_state()

    def __enter__(self) -> None:
        random.setstate(self._python_state)
        set_bit_generator(self._numpy)
        if self._torch:
            self._torch.set_rng_state(self._torch_state)

    def __exit__(self, *_: object) -> None:
        # Reading the state is slow, and one draw tells whether anything else has drawn.
        if random.getrandbits(64) != self._next_draw:
            self._python.seed(random.getrandbits(64))
            self._note_python_state()
        if self._torch:
            self._torch_state = self._torch.get_rng_state()

    def _note_python_state(self) -> None:
        self._python_state = self._python.getstate()
        self._next_draw = self._python.getrandbits(64)


@contextlib.contextmanager
def preserved_global_rng(*, with_torch: bool, in_full: bool = True) -> Iterator[None]:
    """Give the caller its own global generators back after a block that enters GlobalRngs.

    Unless `in_full`, this leaves out what is slow to read and what SB3's algorithms do not use
    without action noise: Python's generator, and the spare one of NumPy's last two normal draws.
    """
    python = random.getstate() if in_full else None
    numpy = get_bit_generator()
    numpy_state: Any = np.random.get_state(legacy=False) if in_full else {}
    torch = sys.modules.get("torch") if with_torch else None
    torch_state = torch and torch.get_rng_state()
    try:
        yield
    finally:
        if python:
            random.setstate(python)
        set_bit_generator(numpy)
        if numpy_state.get("has_gauss"):
            np.random.set_state(numpy_state)
        if torch:
            torch.set_rng_state(torch_state)


@contextlib.contextmanager
def seeded_global_rng(seed: int) -> Iterator[None]:
    """Start all global generators from `seed` inside the block, and put them back after it."""
    with preserved_global_rng(with_torch=True), GlobalRng(seed, with_torch=True):
        yield
