import ctypes.util
import itertools

import imageio_ffmpeg
import numpy as np
import pytest
from commands import all_rows, record, toy

from rlx.evaluation.video_output import encode

needs_gl = pytest.mark.skipif(not ctypes.util.find_library("EGL"), reason="libegl1 is missing")
UNTRAINED = "algo=a2c", "n_envs=1", "total_timesteps=5"


def decoded(path):
    reader = imageio_ffmpeg.read_frames(str(path))
    facts = next(reader)
    frames = [np.frombuffer(frame, np.uint8).astype(int) for frame in reader]
    return facts, frames


@pytest.mark.parametrize(
    ("env", "name", "steps", "seconds"),
    [
        ("breakout", "film.gif", 30, 2.0),
        ("pendulum", "film.mp4", 30, 1.5),
        ("gym env.id=ALE/Breakout-v5", "film.mp4", 30, 2.0),
        ("gym env.id=habits:HabitsBase-v0 env.wrappers=[habits.Skipping]", "film.mp4", 5, 1.0),
        pytest.param("hopper", "film.mp4", 12, 0.096, marks=needs_gl),
    ],
)
def test_record_gives_moving_frames_at_true_speed(train, start, run, env, name, steps, seconds):
    train(*f"env={env}".split(), *UNTRAINED).wait()
    start("record", run, f"out={name}", f"max_steps={steps}", "deterministic=false", PATH="").wait()
    facts, frames = decoded(run.parent / name)
    assert facts["duration"] == pytest.approx(seconds, abs=0.04)
    assert np.abs(frames[-1] - frames[0]).max() > 50


@pytest.mark.parametrize("suffix", [".mp4", ".gif"])
def test_frames_with_odd_sides_are_encoded(tmp_path, suffix):
    frames = (np.full((33, 45, 3), 20 * shade, np.uint8) for shade in range(10))
    encode(frames, 10, tmp_path / f"a b{suffix}")
    _, frames = decoded(tmp_path / f"a b{suffix}")
    assert len(frames) == 10
    assert all(later.mean() > earlier.mean() for earlier, later in itertools.pairwise(frames))


@pytest.mark.parametrize(
    ("fault", "encoder", "cause"),
    [
        ("render_segfault", None, "was killed by SIGSEGV"),
        ("render_hang", None, "silent for longer than hardware.timeout"),
        ("null", "exit 0", "The encoder failed"),
        ("null", "exec sleep 300", "silent for longer than hardware.timeout"),
    ],
)
@pytest.mark.long
def test_a_broken_renderer_or_encoder_costs_only_a_warning(
    train, run, tmp_path, fault, encoder, cause
):
    variables = {}
    if encoder:
        (tmp_path / "ffmpeg").write_text(f"#!/bin/sh\n{encoder}\n")
        (tmp_path / "ffmpeg").chmod(0o755)
        variables = {"IMAGEIO_FFMPEG_EXE": str(tmp_path / "ffmpeg")}
    overrides = *toy(fault=fault), "algo=a2c", "total_timesteps=50", "video.every=50"
    command = train(*overrides, "hardware.timeout=2", **variables).wait()
    assert "warning: No video 50.mp4; training is not affected." in command.stderr
    assert cause in command.stderr
    assert (record(run)["state"], len(all_rows(run))) == ("finished", 5)
    assert list((run / "videos").iterdir()) == []


def test_without_gl_the_error_names_the_packages(train, start, run):
    train("env=reacher", *UNTRAINED).wait()
    command = start("record", run, MUJOCO_GL="glfw", DISPLAY="", WAYLAND_DISPLAY="").wait(1)
    assert "libegl1 libegl-mesa0 libgl1-mesa-dri" in command.stderr
    assert "Traceback" not in command.stderr


@pytest.mark.long
def test_doctor_fails_only_for_what_training_needs(start, tmp_path):
    lines = start("doctor", IMAGEIO_FFMPEG_EXE="/nowhere/ffmpeg").wait().stdout.splitlines()
    verdicts = {line[8:26].strip(): line[:8].strip() for line in lines}
    assert {verdicts[name] for name in ("torch", "Atari ROMs", "MuJoCo", "file locking")} == {"ok"}
    assert verdicts["fast paths"] == "ok"
    assert verdicts["video encoder"] == "absent"
    assert any("pip install --force-reinstall imageio-ffmpeg" in line for line in lines)
    assert list(tmp_path.iterdir()) == []


@pytest.mark.long
def test_an_episode_is_shown_live_or_the_missing_display_is_named(train, start, run):
    train(*toy(), "algo=a2c", "total_timesteps=5").wait()
    shown = start("record", run, "live=true", SDL_VIDEODRIVER="dummy").wait()
    assert "0.5 s, 10 steps, score 10.00" in shown.stdout and not (run / "videos").exists()
    refused = start("record", run, "live=true", DISPLAY="", WAYLAND_DISPLAY="").wait(2)
    assert "needs a display" in refused.stderr
