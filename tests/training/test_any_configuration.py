"""Whatever trains also evaluates, records a video and resumes: a seeded sample of settings."""

import json
import random

import pytest
from commands import assert_same_run, record

ON_POLICY = ["algo.n_steps=8"]
BATCHED = [*ON_POLICY, "algo.batch_size=8"]
OFF_POLICY = ["algo.buffer_size=60", "algo.batch_size=8", "algo.learning_starts=16"]
Q_LEARNING = [*OFF_POLICY, "algo.exploration_fraction=1e-9"]
BUFFERS = [
    "algo.optimize_memory_usage=true algo.replay_buffer_kwargs.handle_timeout_termination=false",
    "algo.n_steps=3",
    "algo.replay_buffer_class=ReplayBuffer",
    "algo.train_freq=2 algo.gradient_steps=-1",
]
NOISE = ["algo.action_noise=normal", "algo.action_noise=ornstein-uhlenbeck"]
SDE = ["algo.use_sde=true", "algo.use_sde=true algo.sde_sample_freq=4"]
OPTIMIZERS = [f"algo.policy_kwargs.optimizer_class={name}" for name in ("AdamW", "SGD", "RMSprop")]
# For each algorithm: its environment, what keeps it small, and lists from which to pick one.
ALGORITHMS = {
    "a2c": ("Pendulum-v1", ON_POLICY, [SDE, OPTIMIZERS]),
    "ppo": ("CartPole-v1", BATCHED, [["algo.clip_range_vf=0.2", "algo.target_kl=1e-4"]]),
    "trpo": ("Pendulum-v1", BATCHED, [SDE]),
    "recurrent_ppo": ("Pendulum-v1", [*BATCHED, "algo.policy_kwargs.lstm_hidden_size=4"], [SDE]),
    "dqn": ("CartPole-v1", Q_LEARNING, [BUFFERS, OPTIMIZERS]),
    "qrdqn": ("CartPole-v1", [*Q_LEARNING, "algo.policy_kwargs.n_quantiles=3"], [BUFFERS]),
    "sac": ("Pendulum-v1", OFF_POLICY, [BUFFERS, [*SDE, *NOISE], ["algo.ent_coef=0.1"]]),
    "tqc": ("Pendulum-v1", OFF_POLICY, [BUFFERS, SDE]),
    "crossq": ("Pendulum-v1", OFF_POLICY, [BUFFERS, NOISE]),
    "td3": ("Pendulum-v1", OFF_POLICY, [BUFFERS, NOISE]),
    "ddpg": ("Pendulum-v1", OFF_POLICY, [BUFFERS, NOISE, OPTIMIZERS]),
}
FOR_ALL = [
    ["n_envs=2"],
    ["fast=false"],
    ["normalize.obs=true", "normalize.reward=true", "normalize.obs=true normalize.reward=true"],
    ["env.action_repeat=2", "env.reward_scale=0.1"],
    [
        "env.wrappers=[NormalizeObservation,NormalizeReward]",
        "env.wrappers=[{FrameStackObservation:{stack_size:2}}]",
        "env.wrappers=[{DelayObservation:{delay:1}},RecordEpisodeStatistics]",
    ],
    ["algo.policy_kwargs.activation_fn=ELU"],
    ["eval.deterministic=false"],
]


def sample(seed):
    rng = random.Random(seed)
    name = list(ALGORITHMS)[seed % len(ALGORITHMS)]
    env, small, own = ALGORITHMS[name]
    picked = [rng.choice(each) for each in own if rng.random() < 0.8]
    picked += [rng.choice(each) for each in FOR_ALL if rng.random() < 0.4]
    return [f"algo={name}", f"env={env}", "recipe=sb3", *small, *" ".join(picked).split()]


SMALL_BUFFER = [
    "algo=dqn",
    "env=gym",
    "env.id=CartPole-v1",
    "recipe=sb3",
    *Q_LEARNING,
    *BUFFERS[0].split(),
]
SAMPLE = [pytest.param(sample(seed), marks=pytest.mark.long) for seed in range(22)]


@pytest.mark.parametrize("overrides", [SMALL_BUFFER, *SAMPLE], ids=" ".join)
def test_what_trains_also_evaluates_records_and_resumes(train, start, run, tmp_path, overrides):
    overrides = *overrides, "algo.policy_kwargs.net_arch=[8]", "env.max_episode_steps=12"
    overrides += "eval.episodes=2", "hardware.vec=inline"
    train(*overrides, "total_timesteps=160", into=tmp_path / "reference").wait()
    train(*overrides, "total_timesteps=96").wait()
    scored = json.loads(start("eval", run, "json=true").wait().stdout)
    assert scored["mean"] == pytest.approx(record(run)["evaluation"], rel=1e-4)
    start("record", run, "out=video.gif", "max_steps=3").wait()
    assert (tmp_path / "video.gif").stat().st_size > 0
    assert "warning" not in start("resume", run, "total_timesteps=160").wait().stderr
    assert_same_run(run, tmp_path / "reference")
