"""Workers are chosen where they pay on this machine, and nowhere else."""

import psutil
import pytest

from rlx.config.environments import GymConfig
from rlx.config.schema import HardwareConfig
from rlx.envs import backend_choice, hosts
from rlx.envs.backend import Backend
from rlx.envs.backend_choice import choose_backend

AUTO = HardwareConfig()


def toy(**kwargs):
    return GymConfig(family="gym", id="toy_envs:Toy-v0", kwargs=kwargs)


def test_a_slow_environment_goes_to_workers_if_there_is_work_to_share():
    slow = toy(delay=0.005, length=4)
    assert choose_backend(slow, 8, AUTO, cores=4) == Backend("process", 4, 120, AUTO.max_restarts)
    assert choose_backend(slow, 1, AUTO, cores=4).kind == "inline"
    assert choose_backend(slow, 8, AUTO, cores=1).kind == "inline"


def test_an_environment_that_fails_its_trial_goes_to_workers():
    assert choose_backend(toy(fault="raise", at=3), 2, AUTO, cores=2).kind == "process"


@pytest.mark.parametrize(
    ("step", "count", "cores", "handover", "kind"),
    [
        (30e-6, 8, 2, None, "inline"),
        (200e-6, 8, 2, 200e-6, "process"),
        (200e-6, 8, 2, 750e-6, "inline"),
        (500e-6, 8, 2, 750e-6, "process"),
        (200e-6, 32, 32, 5e-3, "inline"),
        (5e-3, 8, 2, None, "process"),
    ],
    ids=["cheap", "quick machine", "slow machine", "dearer game", "many workers", "dear"],
)
def test_a_close_case_depends_on_the_machine(monkeypatch, step, count, cores, handover, kind):
    def time_handover(backend):
        assert handover is not None, "a clear case must not wait for trial workers"
        return handover

    monkeypatch.setattr(backend_choice, "_step_seconds", lambda env: step)
    monkeypatch.setattr(backend_choice, "_handover_seconds", time_handover)
    assert choose_backend(toy(), count, AUTO, cores).kind == kind


@pytest.mark.parametrize("module", ["rlx.envs.worker", "no_such_worker"])
def test_trial_workers_are_real_and_none_stays(monkeypatch, caplog, module):
    started, start_module = [], hosts.start_module

    def start(_, *arguments, **keywords):
        started.append(start_module(module, *arguments, **keywords))
        return started[-1]

    monkeypatch.setattr(hosts, "start_module", start)
    seconds = backend_choice._handover_seconds(Backend("process", 2))
    failed = module == "no_such_worker"
    assert (seconds == float("inf")) == ("failed their trial" in caplog.text) == failed
    assert len(started) == 2
    assert not any(psutil.pid_exists(worker.pid) for worker in started)
