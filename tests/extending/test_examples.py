"""The examples run as their own text says, the notebook in a real Jupyter kernel."""

import re
import shlex
import shutil
from pathlib import Path

import nbformat
import pytest
from commands import QUICK, assert_same_run, checkpoint_steps, has_episodes, scalars, wait_for
from jupyter_client.manager import start_new_kernel
from nbclient import NotebookClient
from stable_baselines3 import PPO

EXAMPLES = Path(__file__).parents[2] / "examples"


def documented_words(tmp_path, name):
    shutil.copy(EXAMPLES / name, tmp_path)
    text = (EXAMPLES / name).read_text().replace("\\\\\n", " ")
    return shlex.split(re.search(r"rlx train (.*)", text)[1])


def test_the_extra_loss_falls_and_resumes_exactly(train, start, run, tmp_path):
    words = *documented_words(tmp_path, "aux_ppo.py"), "algo.n_epochs=1", "total_timesteps=2048"
    train(*words, "checkpoint.every=1024", into=tmp_path / "parent").wait()
    forked = start("fork", "parent", "checkpoint=1024", f"hydra.run.dir={run}").wait()
    assert "not exact" not in forked.stderr
    assert_same_run(run, tmp_path / "parent")
    losses = [loss for _, loss in scalars(run / "tensorboard")["train/aux_loss"]]
    assert len(losses) == 8
    assert losses[-1] < losses[0]
    assert PPO.load(run / "model.zip").num_timesteps == 2048


@pytest.mark.long
def test_the_curriculum_climbs_and_resumes_exactly(train, start, run, tmp_path):
    words = documented_words(tmp_path, "curriculum.py")
    train(*words, "checkpoint.every=500", "checkpoint.keep=10", into=tmp_path / "parent").wait()
    forked = start("fork", "parent", "checkpoint=500", f"hydra.run.dir={run}").wait()
    assert "not exact" not in forked.stderr
    assert_same_run(run, tmp_path / "parent")
    lengths = [length for _, length in scalars(run / "tensorboard")["curriculum/length"]]
    assert (lengths[0], lengths[-1]) == (2, 10)
    assert lengths == sorted(lengths)


@pytest.fixture
def private_jupyter(tmp_path, monkeypatch):
    for name in "JUPYTER_RUNTIME_DIR", "JUPYTER_DATA_DIR", "IPYTHONDIR":
        monkeypatch.setenv(name, str(tmp_path / ".jupyter"))


@pytest.mark.long
def test_the_notebook_goes_from_a_table_to_a_c_file(tmp_path, private_jupyter):
    notebook = nbformat.read(EXAMPLES / "notebook.ipynb", 4)
    NotebookClient(notebook, timeout=300, resources={"metadata": {"path": tmp_path}}).execute()
    outputs = [each for cell in notebook.cells for each in cell.get("outputs", [])]
    shown = "".join(each.get("text", "") for each in outputs)
    assert re.search(r"\r *\d+%\|.*\| [\d,]+/5,000 steps", shown)
    assert re.search(r"\r *\d+%\|.*\| \d done, 2 running", shown)
    assert "beats thermostat" in shown
    assert "warning" not in shown.lower()
    kinds = [kind for each in outputs for kind in each.get("data", {})]
    assert (kinds.count("image/png"), kinds.count("text/html")) == (2, 5)
    assert "void policy(" in (tmp_path / "policy.c").read_text()


@pytest.mark.long
def test_interrupting_a_cell_saves_and_the_kernel_lives_on(tmp_path, run, private_jupyter):
    manager, kernel = start_new_kernel(cwd=tmp_path)

    def execute(code):
        reply = kernel.execute_interactive(code, timeout=120)["content"]
        assert reply["status"] == "ok", reply

    try:
        notebook = nbformat.read(EXAMPLES / "notebook.ipynb", 4)
        for cell in [cell for cell in notebook.cells if cell.cell_type == "code"][:2]:
            execute(cell.source)
        words = [*QUICK, "algo=a2c", "hardware.vec=process"]
        task = "env=Greenhouse, env_kwargs={'weather': training}"
        kernel.execute(f"rlx.train(*{words}, 'hydra.run.dir=run', {task})", stop_on_error=False)
        wait_for(lambda: has_episodes(run, 5), 120)
        manager.interrupt_kernel()
        assert kernel.get_shell_msg(timeout=60)["content"]["ename"] == "KeyboardInterrupt"
        budget = f"total_timesteps={checkpoint_steps(run)[-1] + 200}"
        execute(f"rlx.resume('run', '{budget}', {task})")
        execute(f"rlx.train(*{words}, '{budget}', 'hydra.run.dir=straight', {task})")
    finally:
        kernel.stop_channels()
        manager.shutdown_kernel(now=True)
    assert_same_run(run, tmp_path / "straight")
