"""Real runs under the default recipe: units, actions, copies, resumes and sweeps."""

import shlex

import numpy as np
import pytest
import yaml
from commands import assert_same_run, odd, record
from stable_baselines3 import PPO
from stable_baselines3.common.callbacks import BaseCallback, EvalCallback
from stable_baselines3.common.evaluation import evaluate_policy
from stable_baselines3.common.vec_env import DummyVecEnv, VecNormalize
from units import Camera, Slider

import rlx

long = pytest.mark.long
QUICK = "hardware.threads=1", "eval.episodes=0"
TINY = {"seen": 1e-4, "pay": 1e-4, "reach": 1e-4}
HUGE = {"seen": 1e4, "pay": 1e4, "reach": 1e4}
SHIFTED = {"shift": 1e4, "reach": 50.0, "center": 300.0}
STATES = np.random.default_rng(0).uniform(-1, 1, (50, 2))


def slider(**units):
    return ["env=units:Slider-v0", *(f"env.kwargs.{key}={value}" for key, value in units.items())]


def train(folder, *words, **objects):
    return rlx.train(*QUICK, *words, f"hydra.run.dir={folder}", **objects)


def pushes(predict, **units):
    """What a policy does in some states, in the task's own units."""
    env = Slider(**units)
    return np.array([env.push(predict(env.show(*state))[0]) for state in STATES])


def deterministic(run):
    policy = run.policy()
    return lambda observation: policy.predict(observation, deterministic=True)


@pytest.mark.parametrize(
    ("words", "kind"),
    [
        ("algo=ppo total_timesteps=2000", "box"),
        pytest.param("algo=ppo total_timesteps=1000 fast=false", "dict", marks=long),
        pytest.param("algo=ppo total_timesteps=1000 algo.use_sde=true", "box", marks=long),
        pytest.param("algo=a2c total_timesteps=2000", "box", marks=long),
        pytest.param("algo=trpo total_timesteps=1000", "box", marks=long),
        pytest.param("algo=ars total_timesteps=3000", "box", marks=long),
        pytest.param("algo=sac total_timesteps=200", "dict", marks=long),
        pytest.param("algo=dqn total_timesteps=300", "discrete", marks=long),
        pytest.param("algo=xqc total_timesteps=200", "box", marks=long),
        pytest.param("algo=rainbow total_timesteps=300", "discrete", marks=long),
    ],
)
def test_a_run_learns_the_same_policy_in_any_units(tmp_path, words, kind):
    def learnt(name, **units):
        run = train(tmp_path / name, *slider(kind=kind, **units), *words.split())
        return pushes(deterministic(run), kind=kind, **units)

    plain = learnt("plain")
    assert plain.std() > 0.1, "it has learnt nothing to compare"
    for name, units in {"tiny": TINY, "huge": HUGE, "shifted": SHIFTED}.items():
        assert np.abs(learnt(name, **units) - plain).mean() < 0.05, name


class OwnLearn(PPO):
    def __init__(self, *args, n_steps=20, **kwargs):
        super().__init__(*args, n_steps=n_steps, **kwargs)

    def learn(self, *args, **kwargs):
        return super().learn(*args, **kwargs)


class Asking(BaseCallback):
    def _on_step(self):
        return True

    def _on_training_end(self):
        self.action = self.model.predict(np.float32([0.5, -0.5]), deterministic=True)[0]


def test_stock_sb3_a_callback_and_the_export_act_in_the_environments_units(tmp_path, start):
    callback, words = Asking(), ["total_timesteps=5000", "normalize.obs=true"]
    run = train(tmp_path / "run", *slider(**SHIFTED), *words, callbacks=callback)
    expected = pushes(deterministic(run), **SHIFTED)
    assert np.mean(np.sign(expected) == np.sign(STATES[:, 1] - STATES[:, 0])) > 0.9

    model = PPO.load(run.path / "model.zip")
    env = DummyVecEnv([lambda: Slider(**SHIFTED)])
    normalizer = VecNormalize.load(run.path / "vecnormalize.pkl", env)
    stock = pushes(
        lambda x: model.predict(normalizer.normalize_obs(x), deterministic=True), **SHIFTED
    )
    np.testing.assert_allclose(stock, expected, atol=1e-5)
    assert 10 < model.policy.log_std.exp().item() < 50  # It began at half the range, 50.
    assert callback.action == model.predict(np.float32([0.5, -0.5]), deterministic=True)[0]

    onnxruntime = pytest.importorskip("onnxruntime")
    start("export", run.path, "out=policy.onnx").wait()
    session = onnxruntime.InferenceSession(tmp_path / "policy.onnx")
    exported = pushes(lambda x: session.run(["action"], {"observation": x[None]})[0], **SHIFTED)
    np.testing.assert_allclose(exported, expected, atol=1e-2)


def test_an_eval_callback_needs_no_normaliser_of_its_own(tmp_path):
    callback = EvalCallback(Slider(**SHIFTED), eval_freq=600, n_eval_episodes=50, warn=False)
    run = train(tmp_path / "run", *slider(**SHIFTED), "total_timesteps=5000", callbacks=callback)
    assert callback.last_mean_reward == pytest.approx(run.evaluate(50).mean, abs=0.7)
    assert callback.last_mean_reward > -2  # Standing still scores -6.7.


@long
@pytest.mark.parametrize(("algo", "is_dict"), [("dqn", False), ("dqn", True), ("ppo", False)])
def test_a_task_with_pictures_is_learnt_evaluated_and_resumed(tmp_path, algo, is_dict):
    callback = EvalCallback(Camera(is_dict), eval_freq=30, n_eval_episodes=2, warn=False)
    words = "env=units:Camera-v0", f"env.kwargs.is_dict={is_dict}", f"algo={algo}"
    run = train(tmp_path / "run", *words, "total_timesteps=250", callbacks=callback)
    assert callback.best_mean_reward == 5000
    rlx.resume(run.path, "total_timesteps=280", callbacks=[])
    assert run.evaluate(4).mean == 5000


@long
def test_a_subclass_keeps_its_defaults_and_learns_in_any_units(tmp_path):
    words = f"algo._target_={__name__}.OwnLearn", "total_timesteps=3200"
    runs = [train(tmp_path / str(i), *slider(**u), *words) for i, u in enumerate([{}, HUGE])]
    config = record(runs[0].path)["config"]
    assert (config["n_envs"], config["algo"]["n_steps"], config["algo"]["batch_size"]) == (
        4,
        20,
        80,
    )
    plain, huge = pushes(deterministic(runs[0])), pushes(deterministic(runs[1]), **HUGE)
    assert plain.std() > 0.1
    assert np.abs(huge - plain).mean() < 0.05


@pytest.mark.parametrize(
    ("words", "kind"),
    [
        ("algo=ppo", "box"),
        pytest.param("algo=sac", "box", marks=long),
        pytest.param("algo=dqn", "discrete", marks=long),
        pytest.param("algo=ppo hardware.ranks=2", "dict", marks=long),
    ],
)
def test_a_fork_from_half_way_ends_as_the_run_did(start, run, tmp_path, words, kind):
    keys = *slider(kind=kind, **SHIFTED), *words.split(), "total_timesteps=512"
    start("train", *QUICK, *keys, "checkpoint.every=256", f"hydra.run.dir={run}").wait()
    said = start("fork", run, "checkpoint=256", "hydra.run.dir=fork").wait().stderr
    assert "not exact" not in said
    assert_same_run(tmp_path / "fork", run)


def test_a_longer_resume_keeps_the_values_that_were_chosen(tmp_path):
    run = train(tmp_path / "run", *slider(), "total_timesteps=100")
    before = record(run.path)["config"]
    rlx.resume(run.path, "total_timesteps=1000")
    assert record(run.path)["config"] == before | {"total_timesteps": 1000}


def test_the_first_lines_and_cfg_job_show_what_was_chosen(start, run):
    words = *slider(), "total_timesteps=1000"
    shown = yaml.safe_load(start("train", *QUICK, *words, "--cfg", "job").wait().stdout)
    said = start("train", *QUICK, *words, f"hydra.run.dir={run}").wait().stderr.splitlines()
    assert said[0] == "ppo on units:Slider-v0, with values from rlx's general recipe."
    assert {"n_envs=4", "algo.n_steps=32", "normalize.actions=true"} <= set(said[1].split())
    for stored in record(run)["config"], yaml.safe_load((run / ".hydra/config.yaml").read_text()):
        assert (stored["n_envs"], stored["normalize"]) == (shown["n_envs"], shown["normalize"])


@pytest.mark.parametrize(
    ("env", "reason"),
    [
        (odd("Costly", seconds=0.5), "it is slow to build"),
        (odd("Costly", megabytes=200), "it takes much memory"),
        (odd("Costly", limit="process"), "two copies failed in one process"),
        (odd("Costly", limit="machine"), "two copies failed in one process"),
        (odd("Mistaken", mistake="unseeded"), "a seed does not repeat its episodes"),
        (odd("Sharing"), "a seed does not repeat its episodes in a second copy"),
        ([*odd(), "env.replay=false"], "env.replay is false"),
    ],
)
def test_many_copies_only_where_they_are_cheap_and_safe(start, env, reason):
    shown = yaml.safe_load(start("train", *env, "--cfg", "job").wait().stdout)
    assert shown["n_envs"] == 1
    assert shown["tuned_by"] == f"rlx's general recipe, on one copy because {reason}"


def test_a_slow_simulator_is_built_once_to_check_and_once_to_train(start, run, tmp_path):
    words = *odd("Costly", seconds=1.1), "total_timesteps=20", f"hydra.run.dir={run}"
    start("train", *QUICK, *words).wait()
    assert len((tmp_path / "copies").read_text().splitlines()) == 2


def test_an_environment_with_masks_gets_maskable_ppo(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    run = train(tmp_path / "run", "env=toy_envs:Masked-v0", "total_timesteps=200")
    assert record(run.path)["config"]["algo"]["name"] == "maskable_ppo"
    assert not (tmp_path / "illegal action").exists()


def test_init_takes_the_layers_and_the_normaliser_of_its_source(tmp_path):
    layers = "algo.policy_kwargs.net_arch=[7]", "algo.policy_kwargs.activation_fn=ELU"
    old = "recipe=sb3", "algo.n_steps=64", *layers
    source = train(tmp_path / "source", *slider(), "total_timesteps=64", *old)
    frozen = "total_timesteps=64", "algo.learning_rate=0", f"init={source.path}"
    run = train(tmp_path / "run", *slider(), *frozen)
    assert not record(run.path)["config"]["normalize"]["obs"]
    assert (pushes(deterministic(run)) == pushes(deterministic(source))).all()


def test_a_policy_with_n_step_returns_leaves_no_trace_on_the_next_one(tmp_path):
    words = *slider(kind="discrete"), "algo=dqn", "total_timesteps=10"
    runs = [train(tmp_path / str(n), *words, f"algo.n_steps={n}") for n in (3, 1)]
    assert [run.policy().model.n_steps for run in runs] == [3, 1]


@long
def test_a_sweep_fits_each_job_and_its_report_names_the_recipes(start, tmp_path):
    words = *slider(), "total_timesteps=512", "recipe=rlx,sb3", "hydra.sweep.dir=sweep"
    start("train", "-m", *QUICK, *words).wait()
    assert [record(tmp_path / f"sweep/{job}")["config"]["n_envs"] for job in "01"] == [2, 1]
    assert "n_envs: 2" in (tmp_path / "sweep/0/.hydra/config.yaml").read_text()
    report = start("report", "sweep").wait().stdout
    assert "recipe=rlx" in report and "recipe=sb3" in report


@long
@pytest.mark.parametrize(
    ("acts", "algo", "steps"), [("plain", "rainbow", 30_000), ("mixed", "xqc", 20_000)]
)
def test_check_recommends_few_steps_for_a_slow_simulator(start, acts, algo, steps):
    lines = start("check", *odd("Slow", acts=acts), "steps=20").wait().stdout.splitlines()
    assert lines[-2].startswith(f"This trains {algo} for {steps:,} steps, in about ")
    words = shlex.split(lines[-1])
    assert words[2:] == [*odd("Slow", acts=acts), f"algo={algo}", f"total_timesteps={steps:_}"]
    assert f"name: {algo}" in start(*words[1:], "--cfg", "job").wait().stdout


def mean_return(model):
    return evaluate_policy(model, Slider(), n_eval_episodes=50, warn=False)[0]


class Playing(BaseCallback):
    def _on_step(self):
        return True

    def _on_training_end(self):
        self.score = mean_return(self.model)


class NormalizingItself(Playing):
    def _on_training_end(self):
        self.model.predict(self.model.get_vec_normalize_env().normalize_obs(np.zeros(2)))


def test_a_callback_that_plays_by_itself_gets_a_policy_for_raw_observations(tmp_path):
    callback = Playing()
    run = train(tmp_path / "run", *slider(), "total_timesteps=5000", callbacks=callback)
    assert not run.config.normalize.obs and "raw observations" in run.config.tuned_by
    assert callback.score == pytest.approx(run.evaluate(50).mean, abs=0.7)
    words = *slider(), "total_timesteps=50"
    assert train(tmp_path / "own", *words, callbacks=NormalizingItself()).config.normalize.obs
