"""A step's numbers are checked and its scores added, alike with the C code and without."""

import subprocess
import sysconfig
from array import array
from pathlib import Path

import numpy as np
import pytest
from hypothesis import given, settings
from hypothesis import strategies as st
from hypothesis.extra import numpy as arrays

from rlx.config.environments import GymConfig
from rlx.envs import games as games_module
from rlx.envs.backend import Backend
from rlx.envs.batch import End, Step
from rlx.envs.games import Games
from rlx.envs.tally import tally, try_tally
from rlx.errors import RunError

ENVS = 3
SCORES = arrays.arrays(np.float64, ENVS, elements=st.floats(-1e6, 1e6))


def sound_step(dtype=np.float32):
    end = End(1, np.ones(2, dtype), truncated=False)
    return Step(np.ones((ENVS, 2), dtype), np.ones(ENVS), np.array([1.0, 2.0, 3.0]), [end])


@pytest.mark.parametrize("dtype", ["f4", "f8", "u1", "i8", "?"])
@given(totals=SCORES, scores=SCORES)
@settings(derandomize=True, max_examples=10, deadline=None)
def test_the_c_code_takes_a_usual_step_and_adds_what_numpy_adds(dtype, totals, scores):
    step = sound_step(dtype)._replace(scores=scores)
    in_c, in_python = array("d", totals), array("d", totals)
    assert try_tally(step, in_c)
    tally(step, in_python)
    assert list(in_c) == list(in_python) == list(totals + scores)


@pytest.mark.parametrize("dtype", ["f2", "f4", "f8", ">f4"])
@pytest.mark.parametrize("value", [np.nan, np.inf, -np.inf])
@pytest.mark.parametrize(
    ("part", "complaint"),
    [
        (lambda step: step.observations, "Environment 2 .* observation"),
        (lambda step: step.rewards, "Environment 2 .* reward"),
        (lambda step: step.scores, "Environment 2 .* reward"),
        (lambda step: step.ends[0].final_observation, "Environment 1 .* observation"),
    ],
    ids=["observations", "rewards", "scores", "final observation"],
)
def test_what_is_not_finite_is_named_and_never_added(dtype, value, part, complaint):
    step, totals = sound_step(dtype), array("d", [0.0] * ENVS)
    part(step).flat[-1] = value
    assert not try_tally(step, totals)
    with pytest.raises(RunError, match=complaint):
        tally(step, totals)
    assert list(totals) == [0.0] * ENVS


@pytest.mark.parametrize(
    "unusual",
    [
        {"observations": {"position": np.ones((ENVS, 2))}},
        {"observations": np.ones((ENVS, 4))[:, ::2]},
        {"observations": np.frombuffer(bytes(1 + 8 * ENVS), offset=1)},
        {"scores": np.array([1, 2, 3])},
        {"ends": [End(0, None, truncated=True, broken=True)]},
    ],
    ids=["dict", "strided", "unaligned", "whole scores", "broken worker"],
)
def test_an_unusual_step_is_left_to_python_and_counted_once(unusual):
    step, totals = sound_step()._replace(**unusual), array("d", [0.0] * ENVS)
    assert not try_tally(step, totals)
    tally(step, totals)
    assert list(totals) == [1.0, 2.0, 3.0]


def test_games_keep_the_same_account_without_the_c_code(monkeypatch):
    def play():
        games = Games(GymConfig(family="gym", id="Pendulum-v1"), 2, Backend("inline"), seed=0)
        games.reset()
        draws = np.random.default_rng(0).uniform(-2, 2, (450, 2, 1)).astype(np.float32)
        return [each for actions in draws for each in games.step(actions)[1]], games.state_dict()

    episodes, state = play()
    assert [(each.env, each.length) for each in episodes] == [(0, 200), (1, 200)] * 2
    monkeypatch.setattr(games_module, "try_tally", lambda step, totals: False)
    assert play() == (episodes, state)


@pytest.mark.parametrize(
    ("flag", "builds"), [("-O3", True), ("-Ofast", False), ("-ffinite-math-only", False)]
)
def test_the_c_code_is_not_built_under_flags_that_hide_nan(flag, builds):
    source = Path(games_module.__file__).with_name("_tally.c")
    command = ["cc", flag, "-fsyntax-only", "-I", sysconfig.get_path("include"), source]
    result = subprocess.run(command, capture_output=True, text=True, check=False)
    assert (result.returncode == 0) == builds
    assert ("drop the checks for NaN" in result.stderr) != builds
