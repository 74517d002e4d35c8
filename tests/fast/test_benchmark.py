"""The benchmark compares like with like, and its stopwatch counts whole windows."""

import contextlib
import dataclasses
import importlib
import sys
from pathlib import Path

import pytest
import torch

from rlx.algorithms.building import build_agent

SETTINGS = (
    *("gamma", "n_steps", "batch_size", "n_epochs", "gae_lambda", "normalize_advantage"),
    *("ent_coef", "vf_coef", "max_grad_norm", "target_kl", "clip_range_vf", "use_sde"),
    *("buffer_size", "learning_starts", "tau", "train_freq", "gradient_steps"),
    *("target_update_interval", "exploration_fraction", "exploration_final_eps"),
    *("sde_sample_freq",),
)


@pytest.fixture
def speed(monkeypatch):
    monkeypatch.syspath_prepend(Path(__file__).parents[2] / "benchmarks")
    return lambda name: importlib.import_module(f"speed.{name}")


def recipe(model):
    optimizer = getattr(model, "actor", model.policy).optimizer
    return {name: getattr(model, name, None) for name in SETTINGS} | {
        "network": str(model.policy),
        "optimizer": (type(optimizer), optimizer.defaults),
        "learning_rate": model.lr_schedule(0.5),
        "clip_range": model.clip_range(0.5) if hasattr(model, "clip_range") else None,
        "hindsight": hasattr(getattr(model, "replay_buffer", None), "her_ratio"),
        "normalized": model.get_vec_normalize_env() is not None,
    }


@pytest.mark.parametrize(
    "name",
    [
        *("a2c-pacman", "ppo-pacman", "dqn-pacman", "a2c-cartpole", "ppo-hopper", "sac-hopper"),
        *("sac-pendulum", "ppo-pendulum", "ppo-gsde", "ppo-dict", "maskable-ppo", "ppo-extractor"),
        *("tqc-pendulum", "ddpg-pendulum", "qrdqn-cartpole", "sac-her"),
        *("ppo-batched", "ppo-walker-16", "ppo-own-64", "lstm-64"),
    ],
)
def test_both_sides_have_equal_hyperparameters_and_rlx_is_on_a_fast_path(name, speed):
    case = speed("cases").CASES[name]
    few = dataclasses.replace(case, n_envs=2, rlx=(*case.rlx, "hardware.workers=1"))
    if not case.atari:
        few = dataclasses.replace(few, rlx=(*case.rlx, "hardware.vec=inline"))
    config = speed("environment_alone").configure(few)
    with contextlib.closing(speed("environment_alone").make_env(config)) as env:
        ours = build_agent(config, env, torch.device("cpu"))
    theirs = speed("plain_script").build(few, "sb3", "dummy")
    assert recipe(ours.model) == recipe(theirs)
    assert type(ours.model) is type(theirs) and ours.uses_fast_path()
    assert case.window % (case.n_envs * theirs.n_steps) == 0


@pytest.mark.long
def test_a_contestant_runs_window_by_window(speed):
    contestant = speed("contestant").Contestant(
        "ceiling", sys.executable, "environment_alone", "a2c-cartpole"
    )
    with contextlib.closing(contestant):
        assert contestant.run_window() > 0
        assert contestant.peak_megabytes() > 50
