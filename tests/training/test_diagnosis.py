"""Each diagnosis on a run that really has the fault, and none on runs that do well."""

import json
import re
import shlex

import pytest
from commands import record, toy

pytestmark = pytest.mark.long

REACH = "env=faulty:Reach-v0 recipe=rlx total_timesteps=12000"
FAULTS = {
    "entropy_collapsed": "env=cartpole recipe=rlx algo=a2c algo.learning_rate=0.5 "
    "total_timesteps=80000",
    "large_updates": f"{REACH} algo.learning_rate=0.2",
    "unscaled_observations": f"{REACH} env.kwargs.offset=5e4 normalize.obs=false",
    "without_recipe": f"{REACH} env.kwargs.offset=300 env.kwargs.bound=500 recipe=sb3",
    "saturated_actions": f"{REACH} algo=td3 algo.learning_rate=0.3 total_timesteps=2500",
    "useless_value_function": f"{REACH} env.kwargs.is_late=true",
}
HEALTHY = [
    REACH,
    "env=Blackjack-v1 recipe=rlx total_timesteps=12000",  # The gain is small beside the luck.
    "env=cartpole algo=ppo total_timesteps=20000",
    "env=cartpole algo=a2c total_timesteps=30000",
    f"{REACH} algo=sac total_timesteps=2500",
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
    key = next(word for word in shlex.split(diagnosis["remedy"]) if "=" in word).rstrip(".,")
    train(*FAULTS[kind].split(), key, into=tmp_path / "mended").wait()
    assert kinds(tmp_path / "mended") == []
    assert record(tmp_path / "mended")["score"] > record(run)["score"]


def test_a_reward_that_never_varies_is_named_by_a_fifth_of_the_budget(train, run, tmp_path):
    words = "env=faulty:Corridor-v0", "recipe=rlx", "total_timesteps=20000"
    command = train(*words).wait()
    assert kinds(run) == ["no_better_than_random"]
    advice = "Every episode scored the same, so the reward gives nothing to learn from. Reward prog"
    assert advice in " ".join(command.stdout.split())
    (step,) = re.findall(
        rf"After (\S+) steps, this run is not learning yet.*{advice}", command.stderr
    )
    assert 3000 < int(step.replace(",", "")) <= 4000
    train(*words, "env.kwargs.pays_progress=true", into=tmp_path / "mended").wait()
    assert record(tmp_path / "mended")["score"] > 1.1


def test_a_run_that_is_too_short_learns_with_the_budget_that_it_is_told(train, run, tmp_path):
    words = *REACH.split(), "algo.learning_rate=3e-6", "total_timesteps=2500"
    train(*words).wait()
    assert "Try total_timesteps=25_000" in record(run)["diagnoses"][0]["remedy"]
    train(*words, "total_timesteps=25_000", into=tmp_path / "longer").wait()
    assert kinds(tmp_path / "longer") == []


def test_a_collapse_is_named_once_with_the_checkpoint_from_before_it(train, start, run):
    # The agent cannot change what it is paid, so it is kept from learning anything else to report.
    keys = (
        "algo=a2c",
        "recipe=rlx",
        "n_envs=1",
        "algo.n_steps=5",
        "algo.learning_rate=1e-7",
        "total_timesteps=12000",
    )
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
