"""Starting from demonstrations: each source, each kind of algorithm, and the refusals."""

import csv
import json
import shutil

import gymnasium as gym
import numpy as np
import pandas as pd
import pytest
import torch
from commands import QUICK, assert_same_run, checkpoint_steps, record
from demo_rules import SLIDER, slide
from odd_envs import ACTIONS
from units import Slider

import rlx
from rlx.algorithms.building import build_agent
from rlx.config import resolve
from rlx.demos.demonstrators import Demonstrator
from rlx.demos.playing import Playground
from rlx.demos.sources import check_demos, open_source
from rlx.demos.spaces import to_policy_actions
from rlx.demos.start import make_imitation, start_from_demos
from rlx.envs.adaptation import Adaptation
from rlx.envs.quick_check import with_batched_key
from rlx.envs.vector.base import take_rows
from rlx.errors import InputError
from rlx.runs.experiment import identify
from rlx.runs.folder import RunFolder
from rlx.runs.history import weights_digest
from rlx.runs.logs import read_evaluations
from rlx.runs.run import Run
from rlx.runs.trace import TraceStep, write_trace
from rlx.training.preflight import spaces_only

IN_UNITS = ["env=units:Slider-v0", *(f"env.kwargs.{key}={x}" for key, x in SLIDER.items())]
IN_STEPS = ["env=units:Slider-v0", "env.kwargs.kind=discrete"]
RULE = "demos.source=demo_rules.slide"
NORMALIZED = ["normalize.obs=true", "normalize.reward=true"]
SMALL = ["algo.policy_kwargs.net_arch=[32,32]", "algo.buffer_size=5000", "algo.batch_size=32"]


@pytest.fixture(autouse=True)
def one_thread():
    before = torch.get_num_threads()
    torch.set_num_threads(1)
    yield
    torch.set_num_threads(before)


def configured(*words):
    return with_batched_key(resolve(["recipe=sb3", "total_timesteps=400", *words]))


def new_agent(config):
    return build_agent(config, spaces_only(config), torch.device("cpu"))


def started(*words):
    """An agent that has just learnt from its demonstrations."""
    config = configured(*words)
    agent = new_agent(config)
    start_from_demos(make_imitation(agent, config), ".")
    return agent


def act(agent, observations):
    seen = agent.normalizer.normalize_obs(observations) if agent.normalizer else observations
    return agent.model.predict(seen, deterministic=True)[0]


def played(*words, episodes=3):
    config = configured(*words)
    source = open_source(config, ".")
    if not isinstance(source, Demonstrator):
        return source.transitions
    playground = Playground(config, source)
    try:
        return playground.play(None, episodes=episodes).transitions
    finally:
        playground.close()


def slider_episodes(count):
    env = Slider(**SLIDER)
    for seed in range(count):
        observation, steps, is_over = env.reset(seed=seed)[0], [], False
        while not is_over:
            action = np.float32(slide(observation))
            after, reward, _, is_over, _ = env.step(action)
            final = after if is_over else None
            steps.append(TraceStep(observation, action, reward, False, is_over, {}, None, final))
            observation = after
        yield steps


@pytest.fixture
def trace(tmp_path):
    write_trace(tmp_path / "rule.csv", slider_episodes(30))
    return tmp_path / "rule.csv"


def edited(trace, edit):
    rows = list(csv.DictReader(trace.read_text().splitlines()))
    rows = [edit(row) or row for row in rows]
    with open(path := trace.with_name("edited.csv"), "w", newline="") as file:
        writer = csv.DictWriter(file, rows[0].keys())
        writer.writeheader()
        writer.writerows(rows)
    return f"demos.source={path}"


def error_from_rule(agent):
    """The mean distance from the rule's actions, where their range is 2. Doing nothing has 0.8."""
    observations = np.random.default_rng(0).uniform(-1, 1, (200, 2)) * 50 + 300
    wanted = np.array([slide(observation) for observation in observations])
    return np.abs(act(agent, observations) - wanted).mean() / SLIDER["reach"]


# Whole runs.


def test_a_run_starts_at_its_rules_score_and_counts_those_steps_apart(train, run):
    keys = "recipe=rlx", "total_timesteps=600", "eval.episodes=8", "eval.every=300"
    output = train(*IN_UNITS, RULE, *keys, "hardware.vec=inline").wait().stdout
    evaluations = read_evaluations(RunFolder(run))
    assert evaluations[0].step == 0
    assert min(each.mean for each in evaluations) > -150  # Doing nothing scores about -670.
    assert record(run)["demo_steps"] == 600 and record(run)["timesteps"] < 700
    assert "600 more steps, from demo_rules.slide" in output


@pytest.mark.long
@pytest.mark.parametrize(
    ("keys", "step"),
    [(["algo=ppo", "hardware.ranks=2", "algo.n_steps=25"], 0), (["algo=sac", *SMALL], 50)],
    ids=["two ranks", "sac"],
)
def test_a_resume_is_exact_without_the_source(train, start, run, tmp_path, trace, keys, step):
    demos, reference = ("demos.source=rule.csv", "demos.episodes=10"), tmp_path / "reference"
    saving = "total_timesteps=200", "checkpoint.every=50", "checkpoint.keep=9"
    train(*IN_UNITS, *NORMALIZED, *keys, *demos, *saving, into=reference).wait()
    # This is the folder that a kill soon after `step` would have left.
    shutil.copytree(reference, run)
    for later in filter(lambda saved: saved > step, checkpoint_steps(run)):
        shutil.rmtree(run / f"checkpoints/{later}")
    (run / "run.json").write_text(json.dumps(record(run) | {"state": "running"}))
    trace.unlink()
    output = start("resume", run).wait().stderr
    assert f"checkpoint at {step} steps" in output and "not exact" not in output
    assert_same_run(run, reference)


def test_runs_from_an_edited_trace_are_no_repeats(trace, tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    monkeypatch.setattr("rlx.demos.start._FINAL_STEPS", 1)
    monkeypatch.setattr("rlx.demos.start._ROUND_STEPS", 0)

    def trained(seed):
        words = *QUICK, *IN_UNITS, "algo=a2c", "total_timesteps=10", "demos.episodes=2"
        return rlx.train(*words, "demos.source=rule.csv", f"seed={seed}")

    runs = [trained(0)]
    table = pd.read_csv(trace, dtype=str)
    table.to_csv(trace, index=False, encoding="utf-8-sig", lineterminator="\r\n")
    runs.append(trained(1))
    table.loc[0, "reward"] = "-7"
    table.to_csv(trace, index=False)
    runs.append(trained(2))
    first, saved_again, edited = identify([Run.open(run.path) for run in runs])
    assert first.experiment == saved_again.experiment != edited.experiment


@pytest.mark.long
def test_another_run_is_a_source(train, tmp_path):
    keys = "recipe=rlx", "total_timesteps=400"
    train(*IN_UNITS, RULE, *keys, into=tmp_path / "teacher").wait()
    source = f"demos.source={tmp_path / 'teacher'}"
    assert error_from_rule(started(*IN_UNITS, *NORMALIZED, "algo=a2c", source)) < 0.2
    teacher = weights_digest(Run.open(tmp_path / "teacher"))
    assert teacher and open_source(configured(*IN_UNITS, source), ".").digest == teacher
    with pytest.raises(InputError, match="does not fit"):
        open_source(configured(*IN_STEPS, source), ".")
    with pytest.raises(InputError, match="trained without NormalizeObservation"):
        open_source(configured(*IN_UNITS, "env.wrappers=[NormalizeObservation]", source), ".")


# The algorithms.


@pytest.mark.parametrize(
    "keys",
    [
        ["algo=ppo", "normalize.actions=true"],
        pytest.param(["algo=sac", *SMALL], marks=pytest.mark.long),
        pytest.param(
            ["algo=ppo", "algo.use_sde=true", "normalize.actions=true"], marks=pytest.mark.long
        ),
        pytest.param(["algo=trpo"], marks=pytest.mark.long),
        pytest.param(["algo=td3", "fast=false", *SMALL], marks=pytest.mark.long),
        pytest.param(["algo=tqc", *SMALL], marks=pytest.mark.long),
        pytest.param(["algo=xqc", "normalize.reward=false", *SMALL], marks=pytest.mark.long),
    ],
    ids=lambda keys: keys[0],
)
def test_a_trace_is_cloned_in_any_units(trace, keys):
    assert error_from_rule(started(*IN_UNITS, *NORMALIZED, f"demos.source={trace}", *keys)) < 0.2


def test_the_clone_has_its_noise_and_values_and_its_first_updates_are_small(trace):
    keys = "algo=ppo", "algo.gamma=0", "demos.noise=0.1", "normalize.obs=true"
    config = configured(*IN_UNITS, *keys, "normalize.reward=true", f"demos.source={trace}")
    imitation = make_imitation(agent := new_agent(config), config)
    start_from_demos(imitation, ".")
    policy, data = agent.policy, open_source(config, ".").transitions
    assert policy.log_std.exp().item() == pytest.approx(0.1 * SLIDER["reach"], rel=1e-3)
    values = policy.predict_values(imitation.to_inputs(data.observations)).detach().numpy()
    assert np.std(values.ravel() - agent.normalizer.normalize_reward(data.rewards)) < 0.7

    agent.model.num_timesteps = 20  # a tenth of the way to half of the budget
    before = policy.log_std.item(), policy.value_net.bias.item()
    with agent.around_update():
        policy.log_std.data += 1
        policy.value_net.bias.data += 1
    after = policy.log_std.item(), policy.value_net.bias.item()
    assert np.subtract(after, before) == pytest.approx([0.1, 1], abs=1e-4)


@pytest.mark.parametrize(
    "algo", ["dqn", *(pytest.param(name, marks=pytest.mark.long) for name in ("qrdqn", "rainbow"))]
)
def test_a_q_function_prefers_the_rules_action_and_keeps_the_steps(algo):
    keys = f"algo={algo}", "n_envs=3", "algo.n_steps=2", "algo.learning_rate=1e-3", *SMALL
    agent = started(*IN_STEPS, *NORMALIZED, *keys, "demos.source=demo_rules.slide_in_steps")
    assert act(agent, np.array([[-0.5, 0.3], [0.2, 0.2], [0.6, -0.2]])).tolist() == [2, 1, 0]
    epsilon = agent.model.exploration_schedule(1.0)
    assert (agent.model.learning_starts, epsilon) == (0, 0 if algo == "rainbow" else 0.1)
    buffer, rows = agent.replay_buffer, 134  # 400 steps in 3 columns
    assert buffer.size() == rows and buffer.timeouts[rows - 1].all()
    goes_on = buffer.dones[: rows - 1] == 0
    assert (buffer.next_observations[: rows - 1] == buffer.observations[1:rows])[goes_on].all()


def test_the_users_own_warm_up_stays():
    assert configured("algo=sac", "algo.learning_starts=7", RULE).algo.learning_starts == 7


@pytest.mark.long
@pytest.mark.parametrize(
    "keys", [["algo=ppo"], ["algo=dqn", *SMALL, "algo.batch_size=4"]], ids=lambda keys: keys[0]
)
def test_images_are_cloned(keys):
    words = "env=units:Camera-v0", "env.kwargs.is_dict=true", "demos.source=demo_rules.look"
    normalized = "normalize.obs=true", "normalize.obs_keys=[kelvin]", "normalize.reward=true"
    agent = started(*words, *normalized, *keys, "total_timesteps=200")
    data = played(*words)
    assert (act(agent, data.observations) == data.labels).all()


# Spaces and simulators.


@pytest.mark.parametrize("name", ["plain", "start", "starts", "integer", "grid", "mixed", "tuple"])
def test_a_declared_action_comes_back_from_the_policys_space(name):
    space = ACTIONS[name]
    adaptation = Adaptation(gym.spaces.Discrete(2), space, images=True)
    batch = gym.vector.utils.batch_space(space, 20)
    batch.seed(0)
    actions = to_policy_actions(declared := batch.sample(), adaptation)
    for row, action in enumerate(actions):
        assert action in adaptation.action.space
        back, wanted = adaptation.action(action), take_rows(declared, row)
        assert gym.spaces.flatten(space, back) == pytest.approx(
            gym.spaces.flatten(space, wanted), abs=1e-6
        )


def test_a_rule_acts_in_the_declared_spaces():
    keys = "env=odd_envs:OddSpaces-v0", "env.kwargs.observes=nested", "env.kwargs.acts=mixed"
    data = played(*keys, "demos.source=demo_rules.drive")
    signs = 2.0 * data.observations["arm/grip"] - 1
    assert data.labels.tolist() == np.column_stack([-signs, signs, signs / 2]).tolist()


@pytest.mark.parametrize(
    ("env", "rule", "keys"),
    [
        ("Walks", "walk", []),
        ("FiveWalks", "walk", ["n_envs=5"]),
        ("NestedWalks", "walk_nested", []),
        ("MaskedWalks", "walk_in_steps", ["algo=maskable_ppo"]),
    ],
)
def test_a_batched_simulator_gives_whole_episodes_without_reset_steps(env, rule, keys):
    data = played(f"env=simulators:{env}-v0", f"demos.source=demo_rules.{rule}", *keys, episodes=7)
    is_nested = isinstance(data.observations, dict)
    ages, later = (
        seen["1"] if is_nested else seen[:, 1]
        for seen in (data.observations, data.next_observations)
    )
    assert ages.tolist() == [0, 1, 2, 3, 4, 5] * 7 and (later == ages + 1).all()
    assert (data.truncated == (ages == 5)).all() and data.rewards.max() <= 1


def test_a_masked_clone_plays_only_legal_actions():
    keys = "env=simulators:MaskedWalks-v0", "algo=maskable_ppo"  # It asserts that they are legal.
    agent = started(*keys, "demos.source=demo_rules.walk_in_steps")
    assert act(agent, np.float32([[-0.9, 0], [0, 1], [0.9, 0]])).tolist() == [2, 1, 0]


def test_a_rule_and_its_trace_pass_through_the_runs_wrappers(trace):
    keys = "env.frame_stack=2", "env.wrappers=[{ClipReward:{min_reward:-1}}]", "env.reward_scale=3"
    for source in RULE, f"demos.source={trace}":
        data = played(*IN_UNITS, *keys, source)
        assert (data.observations[0, :2] == 0).all() and data.rewards.min() == -3
        assert (data.observations[1, :2] == data.observations[0, 2:]).all()
        assert data.labels[3] == pytest.approx(slide(data.observations[3, 2:]))


# Recordings.


def test_a_trace_without_final_observations_loses_only_its_last_steps(trace):
    def drop_finals(row):
        return {name: cell for name, cell in row.items() if not name.startswith("final")}

    whole = played(*IN_UNITS, f"demos.source={trace}", "demos.episodes=2")
    short = played(*IN_UNITS, edited(trace, drop_finals), "demos.episodes=2")
    assert (short.next_observations == whole.next_observations[~whole.truncated]).all()
    assert np.flatnonzero(short.truncated).tolist() == [8, 17]


def test_a_minari_dataset_gives_the_steps_of_the_same_trace(trace, tmp_path, monkeypatch):
    minari = pytest.importorskip("minari")
    from minari.data_collector import EpisodeBuffer

    monkeypatch.setenv("MINARI_DATASETS_PATH", str(tmp_path / "datasets"))
    buffers = [
        EpisodeBuffer(
            observations=np.array([*(s.observation for s in steps), steps[-1].final_observation]),
            actions=np.array([step.action for step in steps]),
            rewards=[step.reward for step in steps],
            terminations=[step.terminated for step in steps],
            truncations=[step.truncated for step in steps],
        )
        for steps in slider_episodes(3)
    ]
    env = Slider(**SLIDER)
    spaces = {"observation_space": env.observation_space, "action_space": env.action_space}
    with pytest.warns(UserWarning):  # about the metadata that it lacks
        minari.create_dataset_from_buffers("slider/rule-v0", buffers, **spaces)
    ours = played(*IN_UNITS, "demos.source=slider/rule-v0")
    theirs = played(*IN_UNITS, f"demos.source={trace}", "demos.episodes=3")
    assert all(map(np.array_equal, ours, theirs))
    with pytest.raises(InputError, match="Its action space is Box"):
        played(*IN_STEPS, "demos.source=slider/rule-v0")
    with pytest.raises(InputError, match="minari download slider/rule-v1"):
        played(*IN_UNITS, "demos.source=slider/rule-v1")


# Refusals.


def refusal(*words):
    config = configured(*IN_UNITS, *words)
    with pytest.raises(InputError) as raised:
        check_demos(config, new_agent(config).model, ".")
    return str(raised.value)


@pytest.mark.parametrize(
    ("edit", "message"),
    [
        (lambda row: row | {"observation/2": 0}, "has the column observation/2"),
        (lambda row: row.pop("observation/1") and row, "has no column observation/1"),
        (lambda row: row | {"action/0": 0.5}, "line 2: action/0 is 0.5, and the environment has"),
        (lambda row: row | {"observation/0": ""}, "line 2: observation/0 has no number"),
        (lambda row: row | {"terminated": 1}, "line 2: terminated is set"),
    ],
)
def test_a_trace_that_does_not_fit_is_refused_by_column(trace, edit, message):
    assert message in refusal(edited(trace, edit))


@pytest.mark.parametrize(
    ("words", "message"),
    [
        ("demos.source=runs/gone", "There is no such path"),
        ("demos.source=gone.csv", "Cannot read"),
        ("demos.source=random", "Random play shows nothing"),
        ("demos.source=demo_rules.fail", "no such price"),
        ("demos.source=demo_rules.walk_nested", "Return one action from that space"),
        ("demos.source=TRACE demos.episodes=31", "It has 30 episodes"),
        ("demos.source=TRACE env.action_repeat=2", "env.action_repeat=2"),
        ("demos.source=TRACE RESCALED", "has changed the action space"),
        (f"{RULE} RESCALED", "changes the actions"),
        (f"{RULE} env.replay=false", "live system"),
        (f"{RULE} init=model.zip", "overwrite the weights"),
        (f"{RULE} algo=recurrent_ppo", "recurrent_ppo cannot start from demonstrations"),
        (f"{RULE} algo=a3c hardware.ranks=2 gradients_per_update=1", "parameter server"),
    ],
)
def test_a_bad_source_or_algorithm_is_refused(trace, words, message):
    rescaled = "env.wrappers=[{RescaleAction:{min_action:-1.0,max_action:1.0}}]"
    assert message in refusal(
        *words.replace("TRACE", str(trace)).replace("RESCALED", rescaled).split()
    )


def test_a_refusal_leaves_no_folder(train, run):
    assert "no such price" in train(*IN_UNITS, "demos.source=demo_rules.fail").wait(2).stderr
    assert not run.exists()
