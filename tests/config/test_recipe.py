"""Which values each recipe gives, and how the general one follows the budget and the user."""

import dataclasses
import importlib.resources

import pytest
import yaml

from rlx.config.algorithms import ALGORITHMS
from rlx.config.general_recipe import Part, Task
from rlx.config.resolver import resolve_one_run
from rlx.config.schema import Origin
from rlx.config.settings import defaults
from rlx.errors import InputError

TASK = Task(
    observations={"": Part.NUMBERS},
    adapts_images=False,
    is_continuous=True,
    has_masks=False,
    is_batched=False,
    fixed_size=None,
    one_copy_because=None,
    episode_length=100,
    has_acting_callback=False,
    subclass_values={},
    initial_layers={},
)


def fitted(words, **facts):
    task = dataclasses.replace(TASK, **facts)
    words = words.split() if "env=" in words else ["env=mine:Mine-v0", *words.split()]
    return resolve_one_run(words, lambda config, with_copies: task).config


def rollout(config):
    return config.n_envs * config.algo.n_steps * config.hardware.world_size


@pytest.mark.parametrize("algo", ALGORITHMS)
@pytest.mark.parametrize("budget", [1, 10_000, 10_000_000])
def test_every_algorithm_gets_valid_values_that_normalise(algo, budget):
    is_continuous = "Box" in ALGORITHMS[algo].actions
    config = fitted(f"algo={algo} total_timesteps={budget}", is_continuous=is_continuous)
    scales_its_rewards = algo in ("xqc", "rainbow")
    assert (config.normalize.obs, config.normalize.reward) == (True, not scales_its_rewards)
    assert config.origin("normalize.obs") is Origin.RECIPE
    assert config.eval.every == "auto"
    if hasattr(config.algo, "learning_starts"):
        assert config.algo.learning_starts <= budget / 20
    elif algo != "ars" and budget > 1:
        assert rollout(config) <= budget / 30


def test_rollouts_batches_and_warm_up_grow_with_the_budget():
    small, large = (fitted(f"total_timesteps={steps}") for steps in (10_000, 10_000_000))
    assert (small.n_envs, small.algo.n_steps, small.algo.batch_size) == (8, 32, 64)
    assert (large.n_envs, rollout(large)) == (16, 8192)
    small, large = (fitted(f"algo=sac total_timesteps={steps}") for steps in (10_000, 10_000_000))
    assert (small.algo.learning_starts, large.algo.learning_starts) == (333, 10_000)


@pytest.mark.parametrize("words", ["n_envs=1", "n_envs=3", "n_envs=64", "hardware.ranks=2"])
def test_the_rollout_keeps_its_size_however_it_is_split(words):
    usual, config = fitted("total_timesteps=1e5"), fitted(f"total_timesteps=1e5 {words}")
    assert 0.7 < rollout(config) / rollout(usual) < 1.42
    assert config.n_envs * config.algo.n_steps % config.algo.batch_size == 0


def test_more_copies_keep_the_share_of_gradient_steps():
    for algo, share in ("sac", 1), ("dqn", 0.25):
        for n_envs in 1, 2, 16:
            keys = fitted(f"algo={algo} n_envs={n_envs}").algo
            assert keys.gradient_steps / (keys.train_freq * n_envs) == share


def test_long_rollouts_and_long_episodes_get_fewer_copies():
    assert fitted("total_timesteps=1e5 algo.n_steps=2048").n_envs == 1
    assert fitted("total_timesteps=1e5", episode_length=2_000).n_envs == 8
    assert fitted("total_timesteps=1e5", episode_length=None).n_envs == 2


@pytest.mark.parametrize("algo", ["ppo", "a2c", "a3c", "ba3c", "trpo", "dqn"])
def test_an_environment_that_allows_one_copy_gets_one_unless_the_user_asks(algo):
    config = fitted(f"algo={algo}", one_copy_because="it is slow to build")
    assert config.n_envs == 1
    assert config.tuned_by.endswith("on one copy because it is slow to build")
    assert fitted(f"algo={algo} n_envs=4", one_copy_because="it is slow to build").n_envs == 4


def test_the_users_keys_win_even_where_they_are_sb3s_defaults(tmp_path):
    (tmp_path / "algo").mkdir()
    (tmp_path / "algo/mine.yaml").write_text("defaults: [ppo, _self_]\nbatch_size: 64")
    config = fitted(f"--config-dir {tmp_path} algo=mine normalize.obs=false algo.clip_range=0.2")
    assert (config.algo.batch_size, config.algo.clip_range) == (64, 0.2)
    assert (config.normalize.obs, config.normalize.reward) == (False, True)


def test_a_value_made_from_another_key_sees_the_recipes():
    assert fitted("algo.batch_size=${n_envs}").algo.batch_size == 16


def test_images_and_a_users_network_get_their_observations_as_they_are():
    assert not fitted("", observations={"": Part.IMAGE}).normalize.obs
    assert not fitted("algo.policy_kwargs.features_extractor_class=mine.Net").normalize.obs
    assert fitted("algo.policy=mine.Policy").algo.policy_kwargs == {}
    mixed = fitted(
        "", observations={"view": Part.IMAGE, "arm": Part.NUMBERS, "gear": Part.DISCRETE}
    )
    assert (mixed.normalize.obs, mixed.normalize.obs_keys) == (True, ["arm"])


def test_masks_choose_maskable_ppo_unless_an_algorithm_was_chosen(tmp_path):
    (tmp_path / "mine.yaml").write_text("defaults: [config, {override algo: ppo}, _self_]")
    masks = {"has_masks": True, "is_continuous": False}
    assert fitted("algo.gamma=0.9", **masks).algo.name == "maskable_ppo"
    assert fitted("env=cartpole env.wrappers=[mine.Masks]", **masks).algo.name == "maskable_ppo"
    in_file = f"--config-dir {tmp_path} --config-name mine"
    for words in "algo=ppo", "algo._target_=mine.Mine", "recipe=sb3", in_file:
        assert fitted(words, **masks).algo.name == "ppo"


@pytest.mark.parametrize(
    ("budget", "copies", "every"), [(2e5, 32, 250_000), (1e6, 128, 250_000), (1e7, 256, 1e6)]
)
def test_a_batched_simulator_gets_many_copies_and_few_checkpoints(budget, copies, every):
    config = fitted(f"total_timesteps={budget}", is_batched=True)
    assert (config.n_envs, config.algo.n_steps, config.checkpoint.every) == (copies, 32, every)
    assert fitted(f"total_timesteps={budget}", is_batched=True, fixed_size=100).n_envs == 100


def test_masks_reach_recurrent_ppo_unless_they_were_turned_off():
    masks = {"has_masks": True, "is_continuous": False}
    for words in "", "env=cartpole env.wrappers=[mine.Masks]":
        assert fitted(f"{words} algo=recurrent_ppo", **masks).algo.use_masks
    for words in "algo.use_masks=false", "algo._target_=mine.Mine", "recipe=sb3":
        assert not fitted(f"algo=recurrent_ppo {words}", **masks).algo.use_masks
    assert not fitted("algo=recurrent_ppo", is_continuous=False).algo.use_masks


@pytest.mark.parametrize(
    "env", ["env=hopper", "env=LunarLander-v3", "env=mine:Mine-v0", "algo=ars"]
)
def test_recipe_sb3_is_sb3s_defaults(env):
    config = fitted(f"{env} recipe=sb3")
    usual = defaults(type(config.algo))
    assert {key: getattr(config.algo, key) for key in usual} == usual
    assert (config.n_envs, config.normalize) == (1, type(config.normalize)())


def test_a_known_task_gets_the_zoos_entry_unless_rlx_has_its_own():
    assert fitted("env=LunarLander-v3").algo == fitted("env=LunarLander-v3 recipe=zoo").algo
    assert fitted("env=hopper recipe=zoo").algo.learning_rate == 9.80828e-05
    assert fitted("env=hopper").tuned_by == "rlx's recipe, entry Hopper-v5"
    assert fitted("env=hopper").n_envs == 16


@pytest.mark.parametrize("recipe", ["rlx", "zoo", "sb3"])
@pytest.mark.parametrize("task", ["Hopper-v5", "Pusher-v5", "Acrobot-v1"])
def test_both_ways_to_name_an_id_give_one_config(recipe, task):
    assert fitted(f"env=gym env.id={task} recipe={recipe}") == fitted(f"env={task} recipe={recipe}")


def test_every_entry_of_rlxs_own_resolves():
    text = importlib.resources.files("rlx.conf").joinpath("recipe.yaml").read_text()
    for algo, table in yaml.safe_load(text).items():
        for name, entry in table.items():
            task = name.split(", ")[0]
            config = fitted(f"env={task} algo={algo}", is_continuous=algo == "ppo")
            assert config.tuned_by.startswith("rlx's recipe")
            assert config.total_timesteps == entry.get("total_timesteps", 1_000_000)


def test_an_unknown_recipe_is_refused_with_the_choices():
    with pytest.raises(InputError, match=r"rlx.*zoo.*sb3"):
        fitted("recipe=best")
