"""`rlx check`, and the quick check that comes before every training."""

import re

import pytest
from commands import all_rows, habit, odd, record

SHORT = "algo=a2c", "total_timesteps=60"
OLD_GYM = """
import sys, types
import gymnasium

old = sys.modules["gym.envs"] = types.ModuleType("gym.envs")
old.registry = {"Registered-v0": None}


class Underived:
    pass


gymnasium.register("Underived-v0", Underived)
"""


def findings(command):
    found = re.findall(r"(?m)^(ok|warning|FAILED) +(.+?)  +(.*)", command.stdout)
    return {topic: f"{verdict}: {text}" for verdict, topic, text in found}


@pytest.mark.parametrize(
    ("env", "message"),
    [
        (odd("Mistaken", mistake="shape"), r"declared as Box.*\(3,\).*returned the shape \(5,\)"),
        (
            odd("Mistaken", mistake="fractions", observes="bytes"),
            "0.25, which uint8 would store as 0",
        ),
        (odd("Mistaken", mistake="missing", observes="small_image"), "heading is declared"),
        (odd("Mistaken", mistake="range", observes="start"), "returned 9, which is not in it"),
        (odd("Mistaken", mistake="old_step"), "returned 4 values, as the old gym did"),
        ([*odd("Mistaken", mistake="old_step"), "env.max_episode_steps=9"], "returned 4 values"),
        ([*odd("Mistaken", mistake="old_step"), "hardware.vec=process"], "returned 4 values"),
        ([*odd("Mistaken", mistake="old_reset"), "env.frame_stack=2"], r"reset\(\) returned array"),
        (odd("Mistaken", mistake="rewards"), "Return one number"),
        (odd("Mistaken", mistake="nan_reward"), "NaN or infinite reward"),
        (odd("Mistaken", mistake="raise"), r"(?s)odd_envs.py.*KeyError: 'no such joint'"),
        (odd("NoSeed"), r"reset\(\) takes no seed"),
        (odd(acts="unbounded"), "has no bounds"),
        (odd(acts="word"), "no policy can choose"),
        (odd(observes="sequence"), "has no fixed size"),
        (odd(observes="no_such_space"), "KeyError: 'no_such_space'"),
        (["env=old:Registered-v0"], "registered with the old gym. Port it"),
        (["env=old:Underived-v0"], "not a gymnasium.Env. Port it"),
    ],
    ids=lambda value: "-".join(value)[13:] if isinstance(value, list) else "",
)
def test_a_broken_environment_gets_one_refusal_and_no_folder(train, run, tmp_path, env, message):
    (tmp_path / "old.py").write_text(OLD_GYM)
    errors = train(*env, *SHORT).wait(2).stderr
    assert re.search(message, errors), errors
    assert errors.count("error: ") == 1
    assert errors.count("Traceback") == ("KeyError" in message)
    assert not run.exists()


@pytest.mark.parametrize("mistake", ["mixed_reward", "column"])
def test_an_environment_with_a_harmless_mistake_trains(train, run, mistake):
    train(*odd("Mistaken", mistake=mistake), *SHORT, "n_envs=2").wait()
    assert all_rows(run, ("r", "l")) == [(10, 10)] * 6


def test_an_error_that_repeats_is_tried_once_more_and_shown_once(train, run):
    env = odd("Mistaken", mistake="raise_late")
    command = train(*env, "algo=a2c", "n_envs=2", "hardware.workers=2").wait(1)
    assert command.stderr.count("Traceback") == 1
    assert "no passing fault" in command.stderr
    assert "Once it is mended, continue with" in command.stdout
    assert [incident["kind"] for incident in record(run)["incidents"]] == [
        "worker",
        "worker",
        "failure",
    ]


@pytest.mark.long
def test_a_mask_that_the_algorithm_ignores_is_warned_of(train):
    words = "env=toy_envs:Masked-v0", "algo=a2c", "total_timesteps=5", "hardware.max_restarts=9"
    command = train(*words)
    command.until(lambda: "which a2c ignores" in command.stderr)


def test_check_passes_a_sound_environment(start):
    command = start("check", "env=CartPole-v1").wait()
    ending = r"This trains ppo for 100,000 steps, in about \d+ \w+ .*\nrlx train env=CartPole-v1\n"
    assert re.fullmatch(ending, command.stdout.partition("\n\n")[2])
    found = findings(command)
    assert all(text.startswith("ok") for text in found.values()), found
    assert found["render"] == "ok: 600x400 pixels"
    assert found["rewards"] == "ok: from 1 to 1"
    assert 15 < float(found["random policy"].split()[2]) < 35
    assert {"API", "bounds", "Gymnasium", "SB3", "seeds", "resume", "episodes", "speed"} < {*found}


@pytest.mark.parametrize(
    ("env", "topic", "message", "remedy"),
    [
        (odd("Mistaken", mistake="bounds"), "bounds", "has the value 7, outside", None),
        (odd("Mistaken", mistake="unseeded"), "seeds", "gave another episode", None),
        (odd("Counting"), "resume", "Counting.episode lasts", None),
        (
            odd("Mistaken", mistake="endless"),
            "episodes",
            "none ended",
            "env.max_episode_steps=1000",
        ),
        (odd(prize=0), "rewards", "were 0. Check that a reward can be earned", None),
    ],
    ids=lambda value: value if value in ("bounds", "seeds", "resume") else "",
)
@pytest.mark.long
def test_check_names_each_weakness_with_a_remedy(start, env, topic, message, remedy):
    command = start("check", *env).wait()
    text = findings(command)[topic]
    assert text.startswith("warning") and message in text
    if remedy:
        assert remedy in text
        assert command.stdout.endswith(f" {remedy}\n")
        assert findings(start("check", *env, remedy).wait())[topic].startswith("ok")


@pytest.mark.long
@pytest.mark.parametrize("env", [odd("Success"), habit("Global")])
def test_check_trusts_saved_state_and_global_generators(start, env):
    assert findings(start("check", *env).wait())["resume"].startswith("ok: exact")


def test_check_fails_an_environment_that_cannot_train(start):
    command = start("check", *odd("Mistaken", mistake="old_step")).wait(1)
    assert "returned 4 values" in findings(command)["API"]
    assert "Name the environment" in start("check").wait(2).stderr
