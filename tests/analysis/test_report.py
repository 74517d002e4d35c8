import json
import os
import re
import shutil
import subprocess

import imageio_ffmpeg
import pytest
from analysis.logs import rlx_run, sb3_log

from rlx.analysis.report import html as report_html
from rlx.runs.folder import SweepFolder
from rlx.runs.record import Incident, IncidentKind
from rlx.runs.sweep import Job, SweepRecord, write_sweep

MARKUP = "<script>document.title='hacked'</script>|*x*"


@pytest.fixture
def sweep(tmp_path):
    """With window=2, a2c ends at 10 to 14 and ppo at 12.5 to 52.5."""
    for seed in range(5):
        rlx_run(tmp_path / f"a{seed}", [0, 0, *[10 + seed] * 2], algo="a2c", seed=seed)
        rlx_run(tmp_path / f"p{seed}", [0, *[12.5 + 10 * seed] * 3], algo="ppo", seed=seed)
    return tmp_path


def report_of(rlx, *options):
    outcome = rlx("report", ".", "format=json", "window=2", *options)
    assert outcome.code == 0, outcome.err
    return json.loads(outcome.out)["environments"]


def test_groups_are_ranked_scored_and_compared(rlx, sweep):
    (section,) = report_of(rlx, "target=13")
    ppo, a2c = section["groups"]
    assert (ppo["label"], ppo["final_score"], ppo["iqm"]["value"]) == ("ppo", 32.5, 32.5)
    assert 12.5 <= ppo["iqm"]["low"] < 32.5 < ppo["iqm"]["high"] <= 52.5
    assert (a2c["final_score_std"], a2c["steps_per_second"]) == (pytest.approx(2.5**0.5), 100)
    assert [run["steps_to_target"] for run in ppo["runs"]] == [None, 300, 200, 200, 200]
    assert list(ppo["target"].values()) == [4, 1, 200, 2]
    assert list(a2c["target"].values()) == [2, 3, None, None]
    (comparison,) = section["comparisons"]
    assert comparison["probability_of_improvement"]["value"] == 23 / 25
    assert (comparison["verdict"], section["notes"]) == ("ppo is better", [])


def test_text_and_markdown_show_the_same_row(rlx, sweep):
    text = rlx("report", ".", "window=2", "target=20", "out=r.md").out
    row = r"a2c +5 +12\.0 ± 1\.58 +12\.0 \[\S+ \S+\] +100 +0 of 5 +never +never"
    assert re.search(row, text)
    assert re.search(row, (sweep / "r.md").read_text().replace("|", ""))


def test_three_seeds_are_too_few_to_tell(rlx, sweep):
    text = rlx("report", "a0", "a1", "a2", "p2", "p3", "p4", "window=2").out
    assert "too few seeds to tell" in text and "is better" not in text


def test_environments_are_never_pooled_or_compared(rlx, tmp_path):
    rlx_run(tmp_path / "0", [1, 1], env_id="A-v0")
    rlx_run(tmp_path / "1", [100, 100], env_id="B-v0")
    sections = report_of(rlx, "by=algo")
    assert [[group["final_score"] for group in section["groups"]] for section in sections] == [
        [1],
        [100],
    ]
    assert not any(section["comparisons"] for section in sections)


def test_doubtful_runs_are_flagged(rlx, tmp_path):
    rlx_run(tmp_path / "0", [0] * 10 + [100] * 30 + [5] * 10, total_timesteps=5000)
    rlx_run(tmp_path / "1", [1] * 20, seed=1, state="running", total_timesteps=5000)
    rlx_run(tmp_path / "2", [], seed=1, state="failed", total_timesteps=5000)
    text = rlx("report", ".", "window=10").out
    assert "run 0: collapsed from a peak of 100.0 to 5" in text
    assert "run 1: unfinished: killed at 2k of 5k steps" in text
    assert "run 2: no score" in text and "2 of 3" in text
    assert "runs 1, 2: they share a history (the same seed" in text


@pytest.mark.parametrize("what", ["resume", "fork"])
def test_an_inexact_resume_or_fork_is_flagged_with_its_reason(rlx, tmp_path, what):
    incident = Incident(IncidentKind.INEXACT_RESUME, 100, f"This {what} is not exact: a reason.")
    rlx_run(tmp_path / "0", [1, 2], incidents=[incident])
    assert "the resume at step 100 was not exact: a reason.\n" in rlx("report", ".").out


def test_tables_keep_labels_that_look_like_numbers(rlx, tmp_path):
    for label in "007", "1e3":
        rlx_run(tmp_path / label, [1], algo=label)
    for form in "text", "markdown":
        text = rlx("report", ".", f"format={form}").out
        assert {*re.findall(r"^(?:\| )?(\d\S*) ", text, re.MULTILINE)} == {"007", "1e3"}


def test_jobs_that_never_started_are_mentioned(rlx, sweep):
    jobs = [Job(folder, [], {}) for folder in ("a0", "a5")]
    write_sweep(SweepFolder(sweep), SweepRecord(command="", working_dir="", parallel=1, jobs=jobs))
    assert "lacks 1 job not yet started" in rlx("report", ".").err


def test_other_tools_folders_are_compared_too(rlx, tmp_path):
    for seed in (1, 2):
        sb3_log(tmp_path / "sac" / f"Reacher-v5_{seed}" / "0.monitor.csv", [seed] * 4)
        sb3_log(tmp_path / "td3" / f"Reacher-v5_{seed}" / "0.monitor.csv", [-seed] * 4)
    (tmp_path / "cpu_monitor.csv").write_text("time,cpu,mem\n")
    ((sac, td3),) = [section["groups"] for section in report_of(rlx)]
    assert (sac["label"], sac["final_score"], td3["final_score"]) == ("sac/Reacher-v5", 1.5, -1.5)
    assert sac["steps_per_second"] == pytest.approx(200 / 4.25)


def test_markdown_escapes_users_text(rlx, tmp_path):
    rlx_run(tmp_path / "0", [1], algo=MARKUP + "[a](b)")
    text = rlx("report", ".", "format=markdown").out
    assert "&lt;/script>\\|\\*x\\*[a]\\(b)" in text and "<script" not in text


@pytest.mark.parametrize(
    ("option", "message"),
    [("out=r.docx", ".html"), ("target=high", "target=high"), ("out=a0/run.json", "being read")],
)
def test_bad_input_is_refused(rlx, sweep, option, message):
    outcome = rlx("report", ".", option)
    assert outcome.code == 2 and message in outcome.err


@pytest.fixture
def eventful(tmp_path):
    rlx_run(tmp_path / "1", [1, 2], tuned={"policy": "MlpPolicy"})
    run = rlx_run(
        tmp_path / "0",
        [3, 4],
        tuned={"policy": MARKUP},
        command=f"rlx train note={MARKUP}",
        versions={"torch": "2.13.0"},
        incidents=[Incident(IncidentKind.RESUME, 100, MARKUP)],
    )
    with open(run.monitor(0, 0), "a") as file:
        file.write("<b>,1\n")
    run.videos.mkdir()
    run.video(90, "mp4").write_bytes(b"an older one")
    video = imageio_ffmpeg.write_frames(str(run.video(200, "mp4")), (32, 32))
    video.send(None)
    video.send(bytes(32 * 32 * 3))
    video.close()
    return tmp_path


def test_the_html_page_shows_run_details_and_escapes_them(rlx, eventful, monkeypatch):
    rlx("report", ".", "out=r.html")
    page = (eventful / "r.html").read_text()
    for expected in ("algo.policy", "rlx train note=&lt;script", "torch 2.13.0", "200.mp4"):
        assert expected in page
    assert "resume at step 100" in page and "dropped line 5" in page
    assert "<script" not in page and "<b>," not in page
    sources = re.findall(r'(?:src|href)="([^;"]*)', page)
    assert sources == ["data:image/svg+xml", "data:video/mp4"]

    monkeypatch.setattr(report_html, "MAX_VIDEO_BYTES", 10)
    rlx("report", ".", "out=r.html")
    assert "Too large to include" in (eventful / "r.html").read_text()


def test_the_page_opens_in_chromium(rlx, eventful):
    chromium = shutil.which("chromium") or shutil.which("chromium-browser")
    if not chromium:
        pytest.skip("Chromium is not on PATH")
    rlx("report", ".", "out=r.html")
    # The page runs no script, so a second page frames it and writes down what was rendered.
    (eventful / "probe.html").write_text(
        """<iframe src="r.html" onload="
        const page = this.contentDocument, all = (tag) => [...page.querySelectorAll(tag)];
        document.body.textContent = 'SEEN' + JSON.stringify({
            title: page.title, scripts: all('script').length,
            images: all('img').map((image) => image.naturalWidth > 0),
            videos: all('video').map((video) => video.error === null),
            rows: all('table')[0].tBodies[0].rows.length,
            literal: page.body.innerText.includes('|*x*')})"></iframe>"""
    )
    flags = ["--headless", "--disable-gpu", "--disable-quic", "--no-first-run", "--disable-sync"]
    flags += ["--disable-background-networking", "--disable-component-update"]
    flags += ["--allow-file-access-from-files", "--dump-dom"]
    flags += [f"--user-data-dir={eventful / '.profile'}"] + ["--no-sandbox"] * (os.geteuid() == 0)
    dom = subprocess.check_output(
        [chromium, *flags, (eventful / "probe.html").as_uri()], text=True, timeout=120
    )
    assert json.loads(re.search(r"SEEN(\{.*?\})", dom)[1]) == {
        "title": "rlx report",
        "scripts": 0,
        "images": [True],
        "videos": [True],
        "rows": 2,
        "literal": True,
    }
