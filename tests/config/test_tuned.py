import dataclasses
import importlib.util
import json
from collections import OrderedDict

import gymnasium as gym
import numpy as np
import pytest
import torch
import yaml
from ale_py import roms
from commands import QUICK, all_rows, record

from rlx.config import resolve
from rlx.config.algorithms import ALGORITHMS
from rlx.config.environments import env_keys, is_id, suite_of
from rlx.config.recipes import shipped_table
from rlx.config.resolver import Resolver
from rlx.config.schema import parse_config
from rlx.errors import InputError
from rlx.training.preflight import trial_model

ZOO_FILE = """\
default: &default
  n_timesteps: !!float 2e3
  policy: 'MlpPolicy'

# A comment, in a file that went through Windows: \N{GREEK SMALL LETTER GAMMA}
Hopper-v4:
  <<: *default
  n_envs: 2
  normalize: "dict(norm_obs=False, clip_reward=5)"
  learning_rate: 3e-5
  clip_range: lin_0.1
  clip_range_vf: -1
  n_steps: 64
  frame_stack: 2
  env_kwargs: {healthy_reward: 2}
  monitor_kwargs: dict(info_keywords=('x_position',))
  env_wrapper:
    - rl_zoo3.wrappers.FrameSkip:
        skip: 3
    - sb3_contrib.common.wrappers.TimeFeatureWrapper
  callback:
    - stable_baselines3.common.callbacks.StopTrainingOnMaxEpisodes:
        max_episodes: 1000
  policy_kwargs: "dict(log_std_init=-2,
                       activation_fn=nn.ReLU, optimizer_class=th.optim.AdamW,
                       net_arch=dict(pi=[8], vf=(16,)))"

atari:
  env_wrapper:
    - stable_baselines3.common.atari_wrappers.AtariWrapper: {terminal_on_life_loss: False}
  frame_stack: 2
  n_timesteps: 5
"""


def configured(*words):
    return resolve(["recipe=zoo", *words])


def newest_id(name):
    """The newest version of a task, or None if its suite is not installed."""
    if suite := suite_of(name):
        if not importlib.util.find_spec(suite.module):
            return None
        importlib.import_module(suite.module)
    task = name.rpartition("-v")[0]
    return max(env_id for env_id in gym.registry if env_id.rpartition("-v")[0] == task)


@pytest.mark.long
@pytest.mark.parametrize("algo", [name for name in ALGORITHMS if shipped_table(name)])
def test_every_entry_composes_and_builds_its_model_where_it_is_installed(algo):
    examples = {"atari": "pong", "mujoco": "Pusher-v5", "default": "mine:Mine-v0"}
    built, resolver = 0, Resolver()
    table = dict(shipped_table(algo))
    always = table.pop("always", {})
    for name, entry in (table or {"mujoco": always}).items():
        installed = newest_id(name) if is_id(name) else None
        choice = installed or examples.get(name, name)
        config = resolver.resolve([f"algo={algo}", f"env={choice}", "recipe=zoo"]).config
        values = config.to_dict()
        for key, wanted in entry.items():
            if key == "algo" and "policy_kwargs" in wanted:
                assert wanted["policy_kwargs"].items() <= values[key]["policy_kwargs"].items()
                wanted = {part: wanted[part] for part in wanted.keys() - {"policy_kwargs"}}
            assert values[key] == (values[key] | wanted if isinstance(wanted, dict) else wanted)
        assert parse_config(values) == config
        if installed or name in ("atari", "mujoco"):
            if hasattr(config.algo, "buffer_size"):
                small = dataclasses.replace(config.algo, buffer_size=1000)
                config = dataclasses.replace(config, algo=small)
            built += trial_model(config, on_this_machine=False) is not None
    assert built


def test_an_id_gets_the_zoos_budget_values_wrappers_and_normalisation():
    lander = configured("env=LunarLander-v3", "algo=ppo")
    assert (lander.n_envs, lander.total_timesteps, lander.algo.gamma) == (16, 1_000_000, 0.999)
    grid = configured("env=minigrid:MiniGrid-DoorKey-5x5-v0")
    assert (grid.env.wrappers, grid.normalize.obs) == (["minigrid.wrappers.FlatObsWrapper"], True)
    # Its entry has no normalisation, though that of its family has.
    assert not configured("env=Swimmer-v5", "algo=ars").normalize.obs
    assert configured("env=Hopper-v5").algo == configured("env=hopper").algo


@pytest.mark.parametrize("words", ["env=gym env.id=LunarLander", "env=mine:LunarLander-v3"])
def test_tuned_values_come_only_with_the_well_known_id(words):
    config = configured(*words.split())
    assert (config.tuned_by, config.n_envs, config.algo.gamma) == (None, 1, 0.99)


def test_every_atari_id_names_its_rom():
    for rom in roms.get_all_rom_ids():
        assert env_keys(f"ALE/{rom.title().replace('_', '')}-v5")[1]["game"] == rom
    zoos, v5 = configured("env=PongNoFrameskip-v4"), configured("env=ALE/Pong-v5")
    assert (zoos.env.sticky_actions, v5.env.sticky_actions) == (0, 0.25)
    assert zoos.algo == v5.algo == configured("env=pong").algo


@pytest.mark.parametrize(
    ("words", "line"),
    [
        ("env=Acrobot-v1", "a2c on Acrobot-v1, with values from RL Zoo 2.9.2, entry Acrobot-v1."),
        ("env=Acrobot-v1 recipe=sb3", "a2c on Acrobot-v1, with SB3's defaults."),
        ("env=CartPoleNoVel-v1", "with SB3's defaults: there is no entry for it."),
    ],
)
def test_the_first_line_says_whose_values_a_run_uses(train, words, line):
    said = train(*words.split(), "algo=a2c", "total_timesteps=10").wait().stderr
    assert line in said.splitlines()[0]


def test_the_tasks_without_velocities_hide_only_those():
    importlib.import_module("rlx.envs.no_velocity")
    full, hidden = (gym.make(name) for name in ("CartPole-v1", "CartPoleNoVel-v1"))
    assert hidden.reset(seed=1)[0].tolist() == (full.reset(seed=1)[0] * [1, 0, 1, 0]).tolist()
    assert hidden.spec.max_episode_steps == 500


def test_a_missing_suite_and_a_misspelt_id_are_named(train):
    if not importlib.util.find_spec("gymnasium_robotics"):
        assert "pip install gymnasium-robotics" in train("env=FetchReach-v4").wait(2).stderr
    assert "Did you mean LunarLander-v3?" in train("env=lunarlander").wait(2).stderr
    assert "Did you mean LunarLander-v3?" in train("env=LunarLandr-v3").wait(2).stderr


@pytest.mark.long
def test_a_sweep_over_ids_gives_each_its_own_values(start, tmp_path):
    words = "env=Acrobot-v1,MountainCar-v0", "algo=dqn", "total_timesteps=20", *QUICK
    launcher = "hydra/launcher=joblib", "hydra.launcher.n_jobs=2"
    start("train", "-m", *words, *launcher, "hydra.sweep.dir=sweep").wait()
    rates = [record(tmp_path / f"sweep/{job}")["config"]["algo"]["learning_rate"] for job in "01"]
    assert rates == [0.00063, 0.004]
    assert "learning_rate: 0.004" in (tmp_path / "sweep/1/.hydra/config.yaml").read_text()


@pytest.fixture
def zoo(tmp_path):
    (tmp_path / "my ppo.yml").write_bytes(ZOO_FILE.replace("\n", "\r\n").encode("utf-8-sig"))
    return f"zoo={tmp_path / 'my ppo.yml'}"


def test_a_zoo_file_takes_the_place_of_the_shipped_values(zoo):
    config = configured("env=Hopper-v5", zoo, "algo.n_steps=128")
    assert (config.total_timesteps, config.n_envs, config.algo.n_steps) == (2000, 2, 128)
    assert (config.algo.learning_rate, config.algo.clip_range_vf, config.algo.gamma) == (
        3e-5,
        None,
        0.99,
    )
    assert dataclasses.astuple(config.normalize) == (False, True, False, 10, 5, None, 1e-8, 1e-4)
    assert config.algo.policy_kwargs == {
        "log_std_init": -2,
        "activation_fn": "torch.nn.ReLU",
        "optimizer_class": "torch.optim.AdamW",
        "net_arch": {"pi": [8], "vf": [16]},
    }
    assert (config.env.action_repeat, config.env.frame_stack) == (3, 2)
    assert configured("env=Walker2d-v5", zoo).tuned_by.endswith("entry default")
    assert not configured("env=Walker2d-v5", zoo).normalize.obs
    pong = configured("env=pong", zoo).env
    assert (pong.frame_stack, pong.terminal_on_life_loss) == (2, False)


@pytest.mark.parametrize("encoding", ["cp1252", "utf-16"])
def test_a_zoo_file_may_be_pasted_from_a_web_page_and_saved_on_windows(tmp_path, encoding):
    text = "# Résumé\ngamma: &g 0.5\ndefault:\n  n_envs: 3\n\xa0\xa0gamma:\xa0*g\n"
    (tmp_path / "ppo.yml").write_text(text, encoding)
    config = configured("env=CartPole-v1", f"zoo={tmp_path}/ppo.yml")
    assert (config.n_envs, config.algo.gamma) == (3, 0.5)


def test_the_file_that_the_zoo_saves_beside_a_model_is_read_as_data(tmp_path):
    options = {"activation_fn": torch.nn.ReLU, "net_arch": (np.int64(8), 4)}
    saved = OrderedDict(gamma=np.float64(0.9), tau=np.float32(0.5), use_sde=np.True_)
    saved |= {"n_timesteps": 2e3, "policy_kwargs": options, "train_freq": (2, "episode")}
    (tmp_path / "config.yml").write_text(yaml.dump(saved))
    config = configured("env=Pendulum-v1", "algo=sac", f"zoo={tmp_path}/config.yml")
    algo = config.algo
    assert (algo.gamma, algo.tau, algo.use_sde, config.total_timesteps) == (0.9, 0.5, True, 2000)
    assert list(algo.train_freq) == [2, "episode"]
    actor = trial_model(config, on_this_machine=False).actor.latent_pi
    assert (actor[0].out_features, type(actor[1]), actor[2].out_features) == (8, torch.nn.ReLU, 4)


def test_a_zoo_file_has_entries_for_the_users_own_ids(tmp_path):
    (tmp_path / "own.yml").write_text(
        "Mine-v0: {n_timesteps: 7, normalize: 'false'}\nMine-v1: {n_timesteps: 8}"
    )
    for words in "env=lab:Mine-v0", "env=gym env.id=lab:Mine-v0":
        config = configured(*words.split(), f"zoo={tmp_path}/own.yml")
        assert (config.total_timesteps, config.normalize.obs) == (7, False)


@pytest.mark.long
def test_a_run_from_a_zoo_file_trains_and_outlives_the_file(train, start, run, tmp_path, zoo):
    said = train("env=Hopper-v5", zoo, "total_timesteps=128").wait().stderr
    assert "my ppo.yml, entry Hopper-v4" in said.splitlines()[0]
    (tmp_path / "my ppo.yml").unlink()
    start("resume", run, "total_timesteps=256").wait()
    assert all_rows(run, ("x_position",))
    assert json.loads(start("eval", run, "episodes=1", "json=true").wait().stdout)["step"] == 256


@pytest.mark.parametrize(
    ("text", "said"),
    [
        (
            "default: {policy_kwargs: \"dict(a=open('made', 'w'))\"}",
            "would have to be run as Python",
        ),
        ("default: {policy_kwargs: 'dict(net_arch=[64]'}", "cannot read"),
        ("default: {vec_env_wrapper: some.Wrapper}", "no vector wrappers"),
        ("default: {monitor_kwargs: is_success}", "Write it as dict"),
        ("default: {buffer_size: 5}", "name the algo= that the file is for"),
        ("default:\n  env_wrapper:\n    - a.B:\n      size: 2", "Indent them further"),
        ("Acrobot-v1: {n_timesteps: 5}", "no entry for CartPole-v1"),
        ("n_timesteps: 5", "has no entries"),
        ("default:\n\tn_timesteps: 5", "not valid YAML"),
        ("default:\n  n_timesteps: 5\ngamma: 0.5", "gamma outside any entry"),
        ("default: {gamma: !!python/object/apply:os.mkdir [made]}", "line 1: os.mkdir would have"),
        (yaml.dump(OrderedDict(algo="a2c", env="Ant-v4")), "algo=a2c env=Ant-v4 zoo=config.yml"),
    ],
)
def test_a_zoo_file_that_cannot_be_used_says_why(tmp_path, monkeypatch, text, said):
    monkeypatch.chdir(tmp_path)
    (tmp_path / "ppo.yml").write_text(text)
    with pytest.raises(InputError, match=said):
        configured("env=CartPole-v1", "zoo=ppo.yml")
    assert not (tmp_path / "made").exists()
