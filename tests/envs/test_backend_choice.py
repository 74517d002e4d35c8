"""Workers are chosen where they pay on this machine, and nowhere else."""

import pytest

from rlx.config.environments import GymConfig
from rlx.config.schema import HardwareConfig
from rlx.envs.quick_check import choose_backend
from rlx.envs.vector.pool import Backend
from rlx.errors import BrokenEnvironment

AUTO = HardwareConfig()


def toy(**kwargs):
    return GymConfig(family="gym", id="toy_envs:Toy-v0", kwargs=kwargs)


def test_a_slow_environment_goes_to_workers_if_there_is_work_to_share():
    slow = toy(delay=0.005, length=4)
    shared = Backend("process", 4, 120, AUTO.max_restarts, may_isolate=True)
    assert choose_backend(slow, 8, AUTO, cores=4) == shared
    assert choose_backend(slow, 1, AUTO, cores=4).kind == "inline"
    assert choose_backend(slow, 8, AUTO, cores=1).kind == "inline"


def test_an_environment_that_fails_its_trial_is_refused():
    with pytest.raises(BrokenEnvironment, match="the toy broke"):
        choose_backend(toy(fault="raise", at=3), 2, AUTO, cores=2)


@pytest.mark.parametrize(
    ("step", "count", "cores", "kind"),
    [
        (30e-6, 8, 2, "inline"),
        (200e-6, 8, 2, "process"),
        (200e-6, 32, 32, "inline"),
        (5e-3, 8, 2, "process"),
    ],
    ids=["fast", "slower", "many workers", "slow"],
)
def test_workers_must_save_more_than_they_cost(monkeypatch, step, count, cores, kind):
    monkeypatch.setattr("rlx.envs.quick_check._step_seconds", lambda env, hardware: step)
    assert choose_backend(toy(), count, AUTO, cores).kind == kind
