from rlx.algorithms.cpu.old.fallback import FastPathGuard  # noqa: F401  # OLD
