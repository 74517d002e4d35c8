"""Rules and traces."""

import json
import subprocess
import sys

import hand_rules
import numpy as np
import odd_envs
import pandas as pd
import pytest
from commands import TESTS
from hand_rules import Counter, Echo, WalkCounter, echo

from rlx.analysis.plot.trace import draw_traces
from rlx.api.evaluation import evaluate
from rlx.errors import InputError
from rlx.runs.trace import is_trace, read_trace

INLINE = "hardware.vec=inline"
WRAPPED = {
    "env.wrappers": [
        "NormalizeObservation",
        {"RescaleAction": {"min_action": -1, "max_action": 1}},
        {"TimeLimit": {"max_episode_steps": 3}},
    ],
    "env.frame_stack": 2,
}


def score(rule, *words, env=Echo, episodes=3, **keywords):
    return evaluate(rule, INLINE, *words, env=env, episodes=episodes, **keywords)


def test_a_rule_sees_and_acts_beneath_the_wrappers_which_still_end_its_episodes():
    result = score(echo, config=WRAPPED, env_kwargs={"bonus": 1.0})
    assert (result.returns, result.lengths) == ([3.0] * 3, [3] * 3)


def test_a_rule_decides_at_every_step_under_action_repeat():
    words = "env.action_repeat=2", "env.max_episode_steps=3"
    result = score(echo, *words, env_kwargs={"bonus": 1.0, "length": 50})
    assert result.returns == [6.0] * 3


@pytest.mark.parametrize("rule", [Counter, Counter(), Counter().__call__, "hand_rules.Counter"])
def test_a_rule_with_state_is_reset_for_each_episode(rule):
    assert score(rule, "eval.n_envs=2").returns == pytest.approx([-6] * 3, abs=1e-4)


def test_each_copy_of_a_batched_simulator_has_a_rule_of_its_own(tmp_path):
    WalkCounter.was_in_step.clear()
    words = "env.batched=true", "env.kwargs.mode=SameStep"
    result = score(WalkCounter(), *words, env="simulators:Walk-v0", trace=tmp_path / "t.csv")
    assert len(WalkCounter.was_in_step) == 3 * max(result.lengths)
    assert all(WalkCounter.was_in_step)
    episodes = read_trace(tmp_path / "t.csv").episodes().values()
    assert [e.columns["final_observation/1"][-1] for e in episodes] == result.lengths


def test_a_rule_acts_in_the_declared_spaces_of_a_batched_simulator(tmp_path):
    def home(observation):
        return {"push": -1 if observation[0] > 0 else 1}

    score(home, env="simulators:NestedWalks-v0", trace=tmp_path / "t.csv")
    table = pd.read_csv(tmp_path / "t.csv")
    assert list(table["action/push"]) == list(np.where(table["observation/0"] > 0, -1, 1))


def test_random_keeps_to_masks_and_draws_repeat_without_touching_the_callers(tmp_path):
    score("random", env="simulators:MaskedWalks-v0", trace=tmp_path / "t.csv")  # It asserts that.
    assert read_trace(tmp_path / "t.csv").names("mask") == ["mask/0", "mask/1", "mask/2"]
    before = np.random.get_state()[1].copy()
    for rule in "random", hand_rules.noisy:
        first, again, other = (score(rule, seed=seed).returns for seed in (0, 0, 1))
        assert first == again != other
    assert (np.random.get_state()[1] == before).all()


@pytest.mark.parametrize(
    ("rule", "words", "cause"),
    [
        ("rule", [], "No such file"),
        ("hand_rules.ecko", [], "Did you mean echo"),
        ("hand_rules.broken", [], "(?s)hand_rules.broken raised.*IndexError"),
        (lambda observation, info: 0, [], "take the observation alone"),
        (lambda observation: None, [], "returned None"),
        (lambda observation: [1, 2], [], r"returned \[1, 2\], and .* Box"),
        (echo, ["env.wrappers=[hand_rules.Twice]"], "takes 2 steps"),
        (echo, ["env.wrappers=[FlattenObservation]", "env.action_repeat=2"], "Drop one of the two"),
    ],
)
def test_a_rule_that_cannot_be_scored_rightly_is_refused(rule, words, cause):
    with pytest.raises(InputError, match=cause):
        score(rule, *words)


@pytest.mark.parametrize("action", [2, 0.5])
def test_a_discrete_action_is_never_rounded_or_clipped(action):
    with pytest.raises(InputError, match="Discrete"):
        score(lambda observation: action, env="CartPole-v1")


def test_a_trace_holds_nested_spaces_as_the_environment_declares_them(tmp_path):
    seen = []

    def rule(observation):
        seen.append(observation)
        return {"gear": 2, "pedal": 0.25}

    kwargs, path = {"observes": "nested", "acts": "mixed"}, tmp_path / "t.csv"
    assert score(rule, env=odd_envs.Spaces, env_kwargs=kwargs, trace=path).mean == 10
    trace = read_trace(path)
    assert trace.names("action") == ["action/gear", "action/pedal/0"]
    observations = trace.values("observation", odd_envs.OBSERVATIONS["nested"])
    assert np.array_equal(observations["arm"]["angle"], [one["arm"]["angle"] for one in seen])
    assert np.array_equal(observations["values"][0], [one["values"][0] for one in seen])
    assert list(trace.columns["terminated"]) == ([0] * 9 + [1]) * 3
    with pytest.raises(InputError, match="no column action/0"):
        trace.values("action", Echo.action_space)


@pytest.fixture(scope="module")
def trace_file(tmp_path_factory):
    path = tmp_path_factory.mktemp("trace") / "counter.csv"
    score(Counter, config=WRAPPED, trace=path)
    return path


def test_a_trace_has_a_row_for_each_step_and_each_last_observation(trace_file, tmp_path):
    table = pd.read_csv(trace_file)
    assert ",".join(table) == (
        "episode,step,observation/0,action/0,reward,terminated,truncated,"
        "info/miss,info/clock/age,final_observation/0"
    )
    assert list(table["action/0"]) == pytest.approx(list(table["observation/0"] + table.step))
    assert list(table["final_observation/0"].notna()) == list(table.truncated) == [0, 0, 1] * 3
    score(echo, trace=tmp_path / "longer.csv")
    fourth = pd.read_csv(tmp_path / "longer.csv").query("step == 3")["observation/0"]
    assert list(table["final_observation/0"].dropna()) == list(fourth)


def test_a_trace_reads_the_same_after_a_spreadsheet_has_saved_it(trace_file, tmp_path):
    table = pd.read_csv(trace_file).sort_values("reward")
    text = table.astype({"truncated": bool}).to_csv(sep=";", decimal=",", lineterminator="\r\n")
    (path := tmp_path / "saved.csv").write_bytes(f"My trace\r\n{text};;\r\n".encode("utf-16"))
    assert is_trace(path)
    np.testing.assert_equal(read_trace(path).columns, read_trace(trace_file).columns)


@pytest.mark.parametrize(
    ("rows", "cause"),
    [
        ("0,0,1,1,0,0\n0,2,1,1,0,1", "line 3: in episode 0, step 2 follows step 0"),
        ("0,0,high,1,0,0", "line 2: action/0 is 'high'"),
        ("0,0,1,,0,0", "line 2: reward has no number"),
        ("0,0,1,1", "line 2 does not have the header's 6 cells"),
    ],
)
def test_a_damaged_trace_is_refused_with_its_line(tmp_path, rows, cause):
    (path := tmp_path / "t.csv").write_text(
        f"episode,step,action/0,reward,terminated,truncated\n{rows}"
    )
    with pytest.raises(InputError, match=cause):
        read_trace(path)


def test_a_trace_does_not_replace_other_data(tmp_path):
    (path := tmp_path / "prices.csv").write_text("hour,price\n0,80\n")
    with pytest.raises(InputError, match="is not a trace"):
        score(echo, trace=path)
    assert path.read_text() == "hour,price\n0,80\n"


def test_traces_are_overlaid(trace_file):
    figure = draw_traces([trace_file, trace_file], ["$a_", "b"], episode=1)
    panels = {axes.get_title("left"): axes.lines for axes in figure.axes}
    assert [len(lines) for lines in panels.values()] == [2] * 6
    assert panels["return so far"][0].get_ydata() == pytest.approx([0, -1, -3], abs=1e-4)
    assert figure.legends[0].texts[0].get_text() == "$a_: return -3"
    with pytest.raises(InputError, match="no episode 3"):
        draw_traces([trace_file], episode=3)


@pytest.mark.long
def test_the_command_scores_a_rule_in_a_worker_without_torch(tmp_path):
    words = "env=hand_rules:Echo-v0", "policy=hand_rules.Counter", "json=true"
    result = subprocess.run(
        [
            sys.executable,
            "-X",
            "importtime",
            "-m",
            "rlx",
            "eval",
            *words,
            f"trace={tmp_path}/t.csv",
        ],
        cwd=TESTS,
        capture_output=True,
        text=True,
        check=True,
    )
    assert json.loads(result.stdout)["returns"] == pytest.approx([-6] * 10, abs=1e-4)
    assert len(read_trace(tmp_path / "t.csv")) == 40
    assert " torch\n" not in result.stderr
