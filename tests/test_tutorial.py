"""The tutorial and the README's example are run as they are printed, and give what they show."""

import re
import shlex
import signal
import subprocess
import sys
from pathlib import Path

import pytest
from commands import has_episodes, record

pytest.importorskip("onnxruntime", reason="needs [export]")
pytestmark = pytest.mark.long

ROOT = Path(__file__).parent.parent
NUMBER = r"-?\d[\d,.]*\d|-?\d"
DURATION = r"about \d+ (seconds|minutes)"  # A slow machine gives another unit.
WITHOUT_RLX = "import runpy, sys; sys.modules.update(rlx=None, torch=None, gymnasium=None); "


def transcript(page):
    """Each command in the page's console blocks, as words, with the output shown below it."""
    for block in re.findall(r"```console\n(.*?)```", page, re.DOTALL):
        for entry in re.split(r"(?m)^\$ ", block.replace("\\\n", " "))[1:]:
            command, _, shown = entry.partition("\n")
            yield shlex.split(command), shown


def without_numbers(text):
    return re.sub(NUMBER, "0", re.sub(DURATION, "0", text))


def pattern_of(shown):
    """Any number may differ from the page's, and `...` stands for any lines."""
    lines = [line for line in shown.splitlines() if line != "^C"]
    return "".join(
        r"(?:.*\n)*" if line == "..." else re.escape(without_numbers(line) + "\n") for line in lines
    )


def follow(name, start, folder):
    """Do what a page says, and return the last output of each command."""
    page = (ROOT / name).read_text()
    for code, file in re.findall(r"```python\n(# (\S+\.py)\n.*?)```", page, re.DOTALL):
        (folder / file).write_text(code)
    outputs = {}
    for (program, *words), shown in transcript(page):
        if program == "python":
            script = f"{WITHOUT_RLX}runpy.run_path({words[0]!r})"
            output = subprocess.check_output([sys.executable, "-c", script], cwd=folder, text=True)
        elif "^C" in shown:
            run = folder / words[-1].removeprefix("hydra.run.dir=")
            command = start(*words).until(lambda run=run: has_episodes(run, 50))
            output = command.signal(signal.SIGINT).wait(128 + signal.SIGINT).stdout
        else:
            output = start(*words).wait().stdout
        assert re.fullmatch(pattern_of(shown), without_numbers(output)), (words, output)
        outputs[words[0]] = output
    return outputs


def score_in(output):
    return float(re.search(r"(\S+) ±", output)[1])


def test_the_tutorial_leads_to_a_policy_that_keeps_the_tank_filled(start, tmp_path):
    outputs = follow("docs/tutorial.md", start, tmp_path)
    assert score_in(outputs["check"]) < -5000
    assert "cannot render" in outputs["check"]
    incidents = [incident["kind"] for incident in record(tmp_path / "runs/tank")["incidents"]]
    assert incidents == ["resume"]  # an inexact resume would add one
    assert score_in(outputs["eval"]) > -1200
    assert (tmp_path / "tank.png").read_bytes().startswith(b"\x89PNG")
    assert re.findall(r"\d+|on|off", outputs["control.py"]) == ["500", "on", "700", "off"]


def test_the_readmes_example_balances_the_pole(start, tmp_path):
    outputs = follow("README.md", start, tmp_path)
    assert score_in(outputs["eval"]) > 100  # random actions score about 22
    assert (tmp_path / "runs/pole/policy.onnx").exists()
