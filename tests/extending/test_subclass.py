"""A user's subclass trains as it is written."""

import io
import json
import zipfile

import pytest
from commands import all_rows, assert_same_run, checkpoint_steps, record, scalars, weights
from PIL import Image
from tensorboard.backend.event_processing.event_accumulator import EventAccumulator

A2C = "algo=a2c", "n_envs=2"
SAC = "env=pendulum algo=sac algo.policy_kwargs.net_arch=[8] algo.batch_size=8 algo.buffer_size=150"


def target(name):
    return f"algo._target_=user_code.{name}"


def test_a_subclass_that_adds_nothing_trains_as_stock_sb3_does(train, start, run, tmp_path):
    overrides = "algo=ppo", "algo.n_epochs=2", "total_timesteps=700", "normalize.obs=true"
    train(*overrides, "fast=false", into=tmp_path / "stock").wait()
    train(*overrides, target("Plain")).wait()
    assert_same_run(run, tmp_path / "stock")
    said = start("resume", run, "total_timesteps=1000").wait().stderr
    assert "not exact: rlx cannot know the state of Plain" in said


@pytest.mark.long
def test_its_methods_run_and_its_state_resumes_exactly(train, start, run, tmp_path):
    overrides = *A2C, f"+{target('Decaying')}", "algo.kwargs.decay=0.9"
    train(*overrides, "total_timesteps=600", into=tmp_path / "reference").wait()
    train(*overrides, "total_timesteps=300").wait()
    assert "not exact" not in start("resume", run, "total_timesteps=600").wait().stderr
    assert_same_run(run, tmp_path / "reference")
    logged = scalars(run / "tensorboard")["train/ent_coef"]
    assert [step for step, _ in logged] == list(range(10, 601, 10))
    assert [value for _, value in logged] == pytest.approx([0.5 * 0.9**n for n in range(1, 61)])
    assert "at 600 steps" in start("eval", run, "episodes=1").wait().stdout


def test_its_own_predict_is_scored_with_its_own_state(train, start, run):
    train("algo=dqn", target("AlwaysLeft"), "total_timesteps=1024", "eval.episodes=4").wait()
    result = json.loads(start("eval", run, "json=true").wait().stdout)
    assert result["mean"] == record(run)["evaluation"]
    assert all(8 <= score <= 11 for score in result["returns"])


def test_a_narrow_constructor_does_not_block_the_users_keys(train, run):
    overrides = "env=gym", "env.id=CartPole-v1", "recipe=sb3", target("Narrow"), "algo.n_steps=16"
    train(*overrides, "algo.gamma=0.5", "total_timesteps=20").wait()
    assert record(run)["timesteps"] == 32
    assert json.loads(zipfile.ZipFile(run / "model.zip").read("data"))["gamma"] == 0.5


def test_its_own_learn_runs_around_rlxs_checkpoints(train, start, run, tmp_path):
    train(*A2C, "fast=false", "total_timesteps=400", into=tmp_path / "stock").wait()
    train(*A2C, target("OwnLearn"), "total_timesteps=200", "checkpoint.every=100").wait()
    assert checkpoint_steps(run) == [100, 200]
    assert "not exact" not in start("resume", run, "total_timesteps=400").wait().stderr
    assert_same_run(run, tmp_path / "stock")
    assert scalars(run / "tensorboard")["own/after"] == [(200, 200), (400, 400)]


@pytest.mark.long
def test_a_loop_of_its_own_is_followed_and_resumes_exactly(train, start, run, tmp_path):
    overrides = *A2C, target("OwnLoop")
    train(*overrides, "total_timesteps=400", into=tmp_path / "reference").wait()
    train(*overrides, "total_timesteps=200").wait()
    start("resume", run, "total_timesteps=400").wait()
    assert_same_run(run, tmp_path / "reference")
    (steps,) = {value for name, value in weights(run).items() if name.endswith("/step")} or {None}
    assert memoryview(steps).cast("f")[0] == 2 * 40


@pytest.mark.long
def test_extra_rows_in_the_replay_buffer_resume_exactly(train, start, run, tmp_path):
    overrides = *SAC.split(), target("Doubling"), "checkpoint.every=30"
    train(*overrides, "total_timesteps=220", into=tmp_path / "reference").wait()
    train(*overrides, "total_timesteps=130").wait()
    assert "not exact" not in start("resume", run, "total_timesteps=220").wait().stderr
    assert_same_run(run, tmp_path / "reference")


def test_rewritten_rows_of_the_replay_buffer_are_noticed(train, start, run):
    train(*SAC.split(), target("Relabelling"), "total_timesteps=120", "checkpoint.every=30").wait()
    assert "not exact: old rows" in start("resume", run, "total_timesteps=121").wait().stderr


def test_whatever_sb3s_logger_takes_reaches_tensorboard(train, run):
    command = train(*A2C, target("LogsEverything"), "total_timesteps=100").wait()
    logged = {tag: points for tag, points in scalars(run / "tensorboard").items() if "mine" in tag}
    assert logged == {
        "mine/once": [(30, 2.5)],
        "mine/tensor": [(30, 1.5)],
        "mine/mean": [(30, 1.5)],
        "mine/direct": [(99, 7)],
    }
    events = EventAccumulator(str(run / "tensorboard")).Reload()
    assert events.Tensors("mine/text/text_summary")[0].tensor_proto.string_val == [b"a note"]
    assert events.Histograms("mine/histogram")[0].histogram_value.sum == 45
    assert sorted(events.Tags()["images"]) == ["mine/figure", "mine/image", "mine/video"]
    video = Image.open(io.BytesIO(events.Images("mine/video")[0].encoded_image_string))
    assert (video.n_frames, video.size) == (3, (12, 8))
    assert events.PluginTagToContent("hparams")
    assert "mine/list is left out" in command.stderr


@pytest.mark.parametrize(
    ("overrides", "message"),
    [
        (f"{target('Plane')}", "Did you mean Plain?"),
        ("algo._target_=no_such.Class", "there is no module no_such"),
        (f"{target('Decaying')}", "no subclass of PPO, which algo=ppo trains. Add algo=a2c."),
        (f"algo=a2c {target('Decaying')}", "Add algo.kwargs.decay=VALUE"),
        (f"algo=a2c {target('Decaying')} algo.kwargs={{decay:1,dekay:1}}", "Did you mean decay?"),
        (f"{target('Plain')} algo.kwargs.gamma=0.9", "Set algo.gamma"),
        ("algo.kwargs.decay=1", "Add algo._target_"),
        (f"{target('Plain')} hardware.ranks=2", "user_code.Plain cannot be distributed"),
        (f"{target('Unsaveable')}", "_excluded_save_params"),
    ],
)
def test_a_mistake_gets_one_message_and_no_folder(start, tmp_path, overrides, message):
    said = start("train", *overrides.split()).wait(2).stderr
    assert message in said
    assert "Traceback" not in said
    assert list(tmp_path.iterdir()) == []


@pytest.mark.parametrize(
    ("overrides", "last_line"),
    [
        ([target("BrokenInit")], "ValueError: invalid literal"),
        (["algo=a2c", target("BrokenTrain")], "AttributeError: 'BrokenTrain' object has no"),
    ],
)
def test_a_fault_gets_its_own_traceback_once_and_no_folder(start, tmp_path, overrides, last_line):
    command = start("train", *overrides).wait(1)
    assert command.stderr.count("Traceback") == command.stderr.count(last_line) == 1
    assert "user_code.py" in command.stderr
    assert "rlx resume" not in command.stdout
    assert list(tmp_path.iterdir()) == []


def test_a_fault_after_learning_or_in_a_folder_of_the_users_deletes_nothing(train, run, tmp_path):
    train(*A2C, target("BreaksLate")).wait(1)
    assert checkpoint_steps(run)[-1] >= 100
    assert all_rows(run)
    (tmp_path / "mine").mkdir()
    (tmp_path / "mine/notes.txt").write_text("kept")
    train(*A2C, target("BrokenTrain"), into=tmp_path / "mine").wait(1)
    assert (tmp_path / "mine/notes.txt").read_text() == "kept"
