import dataclasses

import pytest
import yaml
from commands import QUICK
from omegaconf import OmegaConf

from rlx.algorithms.arguments import constructor_parameters
from rlx.cli.train_help import train_help
from rlx.config import resolve
from rlx.config.algorithms import ALGORITHMS, Algorithm, SACConfig
from rlx.config.environments import FAMILIES, EnvConfig, Family
from rlx.config.resolver import Resolver
from rlx.config.schema import Origin, all_sections, parse_config, traits_of
from rlx.config.settings import section, setting
from rlx.config.sources import FileLoader
from rlx.errors import InputError
from rlx.system.user_code import import_object


def configured(*words):
    return resolve(words)


def test_an_algorithm_gets_the_values_tuned_for_the_family_or_the_task():
    atari = configured("env=pacman", "algo=a2c")
    assert (atari.n_envs, atari.algo.ent_coef, atari.algo.vf_coef) == (16, 0.01, 0.25)
    assert configured("env=atari", "env.game=qbert", "algo=ppo").algo.clip_range == "lin_0.1"
    hopper = configured("env=hopper", "algo=ppo", "recipe=zoo")
    assert (hopper.normalize.obs, hopper.algo.gamma) == (True, 0.999)
    assert not configured("env=hopper", "algo=sac").normalize.obs


def test_the_zoos_name_for_recurrent_ppo_gets_the_same_values():
    config = configured("env=pong", "algo=ppo_lstm")
    assert config == configured("env=pong", "algo=recurrent_ppo")
    assert (config.algo.clip_range, config.env.terminal_on_life_loss) == ("lin_0.1", False)


def test_the_command_line_wins_over_tuned_values():
    config = configured(
        *("n_envs=3", "env=hopper", "algo.gamma=0.5", "normalize.obs=false"),
        "algo.policy_kwargs.net_arch={pi:[3],vf:[4]}",
    )
    assert (config.n_envs, config.algo.gamma, config.normalize.obs) == (3, 0.5, False)
    assert config.algo.policy_kwargs["net_arch"] == {"pi": [3], "vf": [4]}


@pytest.mark.parametrize("spelling", ["1e6", "1_000_000", "1000000"])
def test_counts_can_be_spelled_three_ways(spelling):
    assert repr(configured(f"total_timesteps={spelling}").total_timesteps) == "1000000"


def test_users_files_inherit_tuned_values_and_beat_them(tmp_path):
    for name, text in {
        "env/mine.yaml": "defaults: [atari, _self_]\ngame: qbert\n",
        "env/bare.yaml": "id: my_module:Mine-v0\n",
        "algo/gentle.yaml": "defaults: [ppo, _self_]\nclip_range: 0.05\n",
    }.items():
        (tmp_path / name).parent.mkdir(exist_ok=True)
        (tmp_path / name).write_text(text)
    config = configured("env=mine", "algo=gentle", f"--config-dir={tmp_path}")
    assert (config.env.name, config.algo.clip_range, config.algo.n_steps) == ("mine", 0.05, 128)
    bare = configured("env=bare", "env.action_repeat=2", f"--config-dir={tmp_path}")
    assert (bare.env.id, bare.env.action_repeat) == ("my_module:Mine-v0", 2)


@pytest.mark.parametrize("name", ALGORITHMS)
def test_the_schema_has_every_sb3_argument_with_sb3s_default(name):
    rlx_sets = {"env", "seed", "device", "verbose", "tensorboard_log", "stats_window_size"}
    if name == "xqc":  # It fixes these arguments of SAC's.
        rlx_sets |= {"use_sde", "sde_sample_freq", "use_sde_at_warmup", "target_update_interval"}
    # Reversed, so that a class's own default wins over that of a base that gets its **kwargs.
    parameters = list(constructor_parameters(import_object(ALGORITHMS[name].stock_class, "algo")))
    theirs = {
        parameter.name: parameter.default
        for _, parameter in reversed(parameters)
        if parameter.name not in rlx_sets | {"policy", "_init_setup_model"}
    }
    ours = dataclasses.asdict(ALGORITHMS[name].config(name=name))
    assert {key: None if ours[key] == {} else ours[key] for key in theirs} == theirs


def test_cfg_all_resolves_a_tuned_network(start):
    words = "train", "env=hopper", "algo=ppo", "--cfg", "all", "--resolve"
    shown = start(words[0], "recipe=zoo", *words[1:]).wait().stdout
    assert yaml.safe_load(shown)["algo"]["policy_kwargs"]["net_arch"] == [256, 256]
    assert yaml.safe_load(start(*words).wait().stdout)["n_envs"] == 16


def test_cfg_job_shows_what_will_be_used(start, tmp_path):
    shown = yaml.safe_load(start("train", "env=hopper", "--cfg", "job", "recipe=zoo").wait().stdout)
    assert parse_config(shown) == configured("env=hopper", "recipe=zoo")
    assert shown["algo"]["policy_kwargs"]["net_arch"] == [256, 256]
    assert list(tmp_path.iterdir()) == []


@pytest.mark.parametrize(
    ("typed", "same_as"),
    [
        ("env.id=Acrobot-v1", "env=gym env.id=Acrobot-v1"),
        ("env=pendulum env.id=Acrobot-v1", "env=gym env.id=Acrobot-v1"),
        ("env=hopper env.id=Swimmer-v5", "env=mujoco env.id=Swimmer-v5"),
        ("env=pacman env.game=qbert", "env=atari env.game=qbert"),
        ("env.id=CartPole-v1", "env=cartpole"),
        ("env=Hopper-v5 env.id=Swimmer-v5", "env=mujoco env.id=Swimmer-v5"),
        ("env=LunarLander-v3 env.id=Acrobot-v1", "env=gym env.id=Acrobot-v1"),
    ],
)
def test_nothing_of_one_environments_preset_reaches_another(typed, same_as):
    assert configured(*typed.split()) == configured(*same_as.split())


def test_a_file_that_inherits_from_a_preset_does_not_take_its_name(tmp_path):
    (tmp_path / "env").mkdir()
    (tmp_path / "env/mine.yaml").write_text("defaults: [hopper, _self_]\nid: Swimmer-v5\n")
    config = configured("env=mine", f"--config-dir={tmp_path}")
    assert (config.env.name, config.algo.gamma) == ("Swimmer-v5", 0.9999)  # Swimmer's entry


@pytest.mark.parametrize(
    ("words", "warning"),
    [
        ("normalize.clip_obs=5", "normalize.clip_obs has no effect without normalize.obs=true"),
        ("normalize.clip_reward=5", "normalize.clip_reward has no effect"),
        ("algo.sde_sample_freq=4", "algo.sde_sample_freq has no effect without algo.use_sde"),
        ("env=pendulum algo=sac algo.ent_coef=0.1 algo.target_entropy=-3", "a fixed algo.ent_coef"),
        ("hardware=gpu hardware=slurm", "write hardware=slurm hardware.gpus=1"),
        ("checkpoint.every=0 checkpoint.minutes=1", "checkpoint.minutes has no effect"),
        ("env=pendulum normalize.obs=true normalize.clip_obs=5", None),
    ],
)
def test_a_key_without_effect_is_warned_of(start, words, warning):
    said = start("train", *words.split(), "--cfg", "job").wait().stderr
    assert said.count("warning") == bool(warning)
    assert (warning or "") in said


def test_a_config_knows_who_set_each_value(tmp_path):
    (tmp_path / "algo").mkdir()
    (tmp_path / "algo/mine.yaml").write_text("defaults: [ppo, _self_]\nn_epochs: 10")
    words = "env=hopper", "recipe=zoo", "algo=mine", "seed=0", "algo.policy_kwargs.ortho_init=true"
    config = configured(f"--config-dir={tmp_path}", *words)
    expected = {
        Origin.USER: [
            "seed",
            "algo.n_epochs",
            "algo.policy_kwargs.ortho_init",
            "algo.policy_kwargs",
        ],
        Origin.RECIPE: ["algo.gamma", "algo.policy_kwargs.net_arch", "normalize"],
        Origin.DEFAULT: ["algo.target_kl", "eval.episodes", "fast"],
    }
    for origin, keys in expected.items():
        assert {key: config.origin(key) for key in keys} == dict.fromkeys(keys, origin)
    resumed = resolve(["total_timesteps=2e6"], saved=parse_config(config.to_dict()))
    assert (resumed.total_timesteps, resumed.algo) == (2_000_000, config.algo)
    assert [resumed.origin("total_timesteps"), resumed.origin("seed")] == [
        Origin.USER,
        Origin.SAVED,
    ]


def test_words_have_the_effect_that_they_have_in_hydra_itself():
    words = (
        "env=gym env.id=A-v0 ++env.kwargs.a.b=[1,2] ~algo.kwargs hydra.verbose=true hardware=cpu"
    )
    ours = Resolver().resolve(words.split()).tree  # this task has no recipe
    hydras, _ = FileLoader("config", None).compose(words.split())
    assert OmegaConf.to_container(ours) == OmegaConf.to_container(hydras)


def test_an_entry_is_all_that_a_new_algorithm_or_family_needs(monkeypatch):
    @section
    class MazeConfig(EnvConfig):
        level: str = setting("easy", "The maze.")

    monkeypatch.setitem(FAMILIES, "maze", Family(MazeConfig, "not_imported"))
    monkeypatch.setitem(ALGORITHMS, "new", Algorithm(SACConfig, "not_imported.New"))
    config = configured("env=maze", "env.level=hard", "algo=new", "algo.tau=0.5")
    assert (config.env.name, config.env.level, config.algo.tau) == ("maze", "hard", 0.5)
    shown = train_help(["algo=new"])
    assert "env.level=easy" in shown and "algo.tau=0.005" in shown


def test_keys_of_one_name_have_the_same_traits_everywhere():
    declared = {}
    for prefix, cls in all_sections():
        for field in dataclasses.fields(cls):
            traits = field.metadata.get("traits", {})
            assert declared.setdefault(prefix + field.name, traits) == traits, (cls, field.name)


def test_a_key_inherits_the_traits_of_its_section_unless_it_has_its_own():
    assert traits_of("hardware.sbatch.mem").resumable and traits_of("hardware.ranks").resumable
    assert not traits_of("hardware.sbatch.mem").affects_scores
    assert traits_of("hardware.ranks").affects_scores


def test_the_tuned_env_group_is_refused_with_a_step_that_works(tmp_path):
    old, new = tmp_path / "tuned/env/ppo/cartpole.yaml", tmp_path / "tuning/mine.yaml"
    old.parent.mkdir(parents=True)
    old.write_text("# @package _global_\nalgo: {gamma: 0.5}")
    for words in [f"--config-dir={tmp_path}"], ["tuned/env=ppo/cartpole"]:
        with pytest.raises(InputError, match=r"add \+tuning=NAME"):
            resolve(words)
    new.parent.mkdir()
    old.rename(new)
    assert configured(f"--config-dir={tmp_path}", "+tuning=mine").algo.gamma == 0.5


@pytest.mark.parametrize(
    ("flags", "text"), [("--info defaults", "algorithm/ppo"), ("--hydra-help", "--multirun")]
)
def test_hydras_own_flags_print(start, flags, text):
    assert text in start("train", *flags.split()).wait().stdout


LISTENER = """
import os
from hydra.experimental.callback import Callback

class Listener(Callback):
    def on_job_start(self, config, **kwargs):
        print("Heard", os.path.basename(os.getcwd()), os.environ["CARD"], config.algo.n_steps)
"""


@pytest.mark.long
def test_a_single_run_has_hydras_callbacks_variables_and_chdir(start, tmp_path):
    (tmp_path / "lab.py").write_text(LISTENER)
    words = "algo=a2c", "total_timesteps=5", "hydra.run.dir=run", "hydra.job.chdir=true"
    hydras = "+hydra.callbacks.a._target_=lab.Listener", "+hydra.job.env_set.CARD=7"
    assert "Heard run 7 5" in start("train", *QUICK, *words, *hydras).wait().stdout
    assert "- algo=a2c" in (tmp_path / "run/.hydra/overrides.yaml").read_text()
