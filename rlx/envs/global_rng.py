"""A private state of the global random generators for each environment.

Many environments draw from `random`, `np.random` or torch. Left to share those with each other and
with the agent, their episodes would depend on which process each of them is in.
"""

import contextlib
import random
import sys
from collections.abc import Iterator

import numpy as np
from numpy.random.mtrand import get_bit_generator, set_bit_generator


class GlobalRng:
    """Inside a `with` block, the global generators go on from where its last block left them.

    It does not put back what they were before: `preserved_global_rng` does, for many at once.
    """

    def __init__(self, seed: int, *, with_torch: bool) -> None:
        self._python = random.Random(seed).getstate()
        self._numpy = np.random.MT19937(seed)
        self._torch = sys.modules.get("torch") if with_torch else None
        if self._torch:
            self._torch_state = self._torch.Generator().manual_seed(seed).get_state()

    def __enter__(self) -> None:
        random.setstate(self._python)
        set_bit_generator(self._numpy)
        if self._torch:
            self._torch.set_rng_state(self._torch_state)

    def __exit__(self, *_: object) -> None:
        self._python = random.getstate()
        if self._torch:
            self._torch_state = self._torch.get_rng_state()


@contextlib.contextmanager
def preserved_global_rng(*, with_torch: bool) -> Iterator[None]:
    """Put the global generators back after the block."""
    python, numpy = random.getstate(), get_bit_generator()
    numpy_state = np.random.get_state(legacy=False)
    torch = sys.modules.get("torch") if with_torch else None
    torch_state = torch and torch.get_rng_state()
    try:
        yield
    finally:
        random.setstate(python)
        set_bit_generator(numpy)
        # Normal draws come in pairs, and a change of generator drops the one that was left over.
        if numpy_state["has_gauss"]:
            np.random.set_state(numpy_state)
        if torch:
            torch.set_rng_state(torch_state)


@contextlib.contextmanager
def seeded_global_rng(seed: int) -> Iterator[None]:
    """Start all global generators from `seed` inside the block, and put them back after it."""
    with preserved_global_rng(with_torch=True), GlobalRng(seed, with_torch=True):
        yield
