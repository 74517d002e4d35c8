"""The commands in the manual are run, on a small budget, so that they cannot rot."""

import importlib.util
import re
import shlex
import shutil
from pathlib import Path

import pytest
from commands import QUICK, Command

from rlx.config.algorithms import ALGORITHMS
from rlx.config.schema import all_sections
from rlx.config.settings import defaults
from rlx.config.sweeps import TuneConfig

ROOT = Path(__file__).parent.parent
PAGES = [ROOT / "README.md", *sorted(ROOT.glob("docs/*.md"))]
EXTRAS = {
    "env=doom": "vizdoom",
    "export": "onnxruntime",
    "mlflow": "mlflow",
}


def documented_commands():
    for page in PAGES:
        for block in re.findall(r"```sh\n(.*?)```", page.read_text(), re.DOTALL):
            for line in block.replace("\\\n", " ").splitlines():
                if line.startswith("rlx "):
                    yield shlex.join(shlex.split(line, comments=True))


def write_documented_files(folder):
    """A block that starts with a comment naming a file is that file."""
    for page in PAGES:
        for name, text in re.findall(
            r"```\w+\n# (\S+\.(?:py|yaml))\n(.*?)```", page.read_text(), re.S
        ):
            (folder / name).parent.mkdir(parents=True, exist_ok=True)
            (folder / name).write_text(text)


def on_a_small_budget(words):
    if words[0] in ("resume", "fork"):
        return [re.sub(r"^total_timesteps=.*", "total_timesteps=1500", word) for word in words]
    if words[0] == "tune":
        once = (
            "tune.trials=1",
            "tune.rungs=1",
            "tune.seeds=0",
            "eval.episodes=1",
            "eval.max_steps=2",
        )
        here = [word for word in words if not word.startswith("hardware")]
        return [*here, *once, "total_timesteps=32", "n_envs=2", "algo.n_steps=16"]
    if words[0] != "train":
        return [*words, "max_steps=20"] if words[0] in ("eval", "record") else words
    line = " ".join(words)
    # Each further job or rank would cost a process, and cluster commands are tested elsewhere.
    if "-m" in words:
        words = [re.sub(r"^([\w.]+)=[\w.,-]+,", r"\1=", word) for word in words]
    if "hardware=slurm" in line or "hardware=lab" in line:
        return [*(word for word in words if word != "-m"), "hardware.dry_run=true"]
    if "submitit_slurm" in line or "hardware.ranks" in line:
        return [*words, "--cfg", "job"]
    small = [
        "total_timesteps=1",
        "n_envs=2",
        "eval.episodes=1",
        "eval.max_steps=2",
        "video.every=0",
    ]
    if not re.search("algo=(sac|td3|dqn)", line):
        small += ["algo.n_steps=16"]
    return [*words, *small]


@pytest.fixture(scope="module")
def finished_run(tmp_path_factory):
    folder = tmp_path_factory.mktemp("documented")
    overrides = "algo=a2c", "total_timesteps=1000", "eval.episodes=1", "hydra.run.dir=outputs/run"
    Command(["train", *QUICK, *overrides], folder).wait()
    return folder / "outputs"


@pytest.mark.parametrize("line", dict.fromkeys(documented_commands()))
@pytest.mark.long
def test_a_documented_command_works(start, tmp_path, finished_run, line):
    for word, module in EXTRAS.items():
        if word in line and not importlib.util.find_spec(module):
            pytest.skip(f"needs {module}")
    shutil.copytree(finished_run, tmp_path / "outputs")
    write_documented_files(tmp_path)
    words = [word.replace("RUN", "outputs/run") for word in shlex.split(line)[1:]]
    command = start(*on_a_small_budget(words)).wait()
    assert command.stdout


def test_every_key_but_sb3s_own_is_in_the_manual():
    manual = "".join(page.read_text() for page in PAGES)
    keys = [
        prefix + key
        for prefix, section in [*all_sections(), ("tune.", TuneConfig)]
        if not prefix.startswith(("algo.", "logger."))
        for key in defaults(section)
    ]
    assert [key for key in [*keys, *ALGORITHMS] if f"`{key}`" not in manual] == []


def anchors_in(page):
    headings = re.findall(r"(?m)^#+ (.*)", page.read_text())
    return [re.sub(r"[^\w -]", "", heading).lower().replace(" ", "-") for heading in headings]


def test_every_link_leads_to_a_file_and_a_heading_that_exist():
    broken = []
    for page in [*PAGES, ROOT / "CHANGELOG.md"]:
        for file, anchor in re.findall(r"\]\((?!http)([^)#]*)#?([^)]*)\)", page.read_text()):
            target = page.parent / file if file else page
            if not target.exists() or (anchor and anchor not in anchors_in(target)):
                broken.append(f"{page.name} links to {file}#{anchor}")
    assert broken == []
