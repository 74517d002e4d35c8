"""Each diagnosis on a run that really has the fault, and none on runs that do well."""

import json
import shlex

import pytest
from commands import record, toy

pytestmark = pytest.mark.long

PPO = "algo=ppo n_envs=4 algo.n_steps=64 algo.batch_size=128 total_timesteps=12000"
PPO += " algo.gamma=0.5 algo.learning_rate=0.003"
FAULTS = {
    "entropy_collapsed": "env=gym env.id=CartPole-v1 algo=a2c algo.learning_rate=0.5 n_envs=8 "
    "total_timesteps=80000",  # long enough for the logs to have a point before half-way
    "large_updates": f"env=faulty:Reach-v0 {PPO} algo.learning_rate=0.2",
    "unscaled_observations": f"env=faulty:Reach-v0 env.kwargs.offset=5e4 {PPO}",
    "unscaled_rewards": f"env=faulty:Reach-v0 env.kwargs.pay=1e6 {PPO}",
    "saturated_actions": f"env=faulty:Reach-v0 env.kwargs.bound=0.005 {PPO}",
    "useless_value_function": f"env=faulty:Reach-v0 env.kwargs.is_blind=true {PPO}",
}
HEALTHY = [
    f"env=faulty:Reach-v0 {PPO}",
    f"env=Blackjack-v1 {PPO}",  # the gain is small beside the luck of the cards
    "env=cartpole algo=ppo total_timesteps=20000",
    "env=cartpole algo=a2c total_timesteps=30000",
    "env=faulty:Reach-v0 algo=sac algo.policy_kwargs.net_arch=[32] algo.batch_size=32 "
    "total_timesteps=2500",
]


def kinds(run):
    return [diagnosis["kind"] for diagnosis in record(run)["diagnoses"]]


@pytest.mark.parametrize("kind", FAULTS)
def test_a_fault_is_named_and_the_suggested_key_fixes_it(train, start, run, tmp_path, kind):
    said = " ".join(train(*FAULTS[kind].split()).wait().stdout.split())
    assert kind in kinds(run), said
    assert len({*kinds(run)} - {"no_better_than_random"}) <= 2, said
    diagnosis = record(run)["diagnoses"][kinds(run).index(kind)]
    assert f"Check: {diagnosis['evidence']} {diagnosis['remedy']}" in said
    assert diagnosis["evidence"] in start("report", run).wait().stdout
    if kind != "useless_value_function":
        key = next(word for word in shlex.split(diagnosis["remedy"]) if "=" in word).rstrip(".,")
        train(*FAULTS[kind].split(), key, into=tmp_path / "mended").wait()
        assert kinds(tmp_path / "mended") == []


def test_a_reward_that_never_varies_is_named(train, run):
    words = "env=gym env.id=MountainCar-v0 algo=a2c n_envs=8 total_timesteps=10000"
    said = " ".join(train(*words.split()).wait().stdout.split())
    assert kinds(run) == ["no_better_than_random"]
    assert "score -200.0, and its first 20 scored -200.0. Every episode scored the same" in said


def test_a_collapse_is_named_once_with_the_checkpoint_from_before_it(train, start, run):
    # The agent cannot change what it is paid, so it is kept from learning anything else to report.
    keys = "algo=a2c", "algo.learning_rate=1e-7", "total_timesteps=12000"
    said = train(*toy("Falling"), *keys, "eval.every=4000", "eval.episodes=1").wait().stdout
    assert kinds(run) == ["collapsed"]
    evidence = "from a peak of 30.0 to 15.0. checkpoint=best has the policy that evaluated at 30.0."
    assert f"{evidence} Try algo.learning_rate=1e-08." in " ".join(said.split())
    best = start("eval", run, "checkpoint=best", "episodes=1", "json=true").wait().stdout
    assert json.loads(best)["step"] == 8000
    assert start("report", run, "out=page.html").wait().stdout.count("collapsed") == 1
    assert (run.parent / "page.html").read_text().count('"flag">collapsed') == 1


@pytest.mark.parametrize("words", HEALTHY)
def test_a_run_that_learns_gets_no_diagnosis(train, run, words):
    assert "Check:" not in train(*words.split()).wait().stdout
    assert kinds(run) == []
