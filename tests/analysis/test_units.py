"""What other tools' logs count is worked out where it can be, and never assumed in silence."""

import pytest
from analysis.logs import csv_rows, header, write


def log(folder, env_id, lengths):
    body = "".join(f"-21,{length},{at + 1.5}\n" for at, length in enumerate(lengths))
    return write(folder / "log/0.monitor.csv", header(env_id=env_id) + "r,l,t\n" + body).parent


@pytest.mark.parametrize(
    ("env_id", "lengths", "keys", "steps", "said"),
    [
        ("PongNoFrameskip-v4", [770, 860, 930], [], 2560, "count agent steps. By that count"),
        ("PongNoFrameskip-v4", [3080, 3440, 3720], [], 2560, "count frames. By that count"),
        ("ALE/Pong-v5", [3080, 3440, 3720], [], 2560, "count frames. By that count"),
        ("PongNoFrameskip-v4", [9000] * 3, [], 6750, "warning: PongNoFrameskip-v4: l is taken"),
        ("PongNoFrameskip-v4", [800], [], 200, "cannot tell"),
        ("UnheardOfNoFrameskip-v4", [800] * 3, [], 600, "If not, add lengths=steps"),
        ("PongNoFrameskip-v4", [9000] * 3, ["lengths=steps"], 27_000, None),
        ("PongNoFrameskip-v4", [800] * 3, ["lengths=frames"], 600, None),
        ("Reacher-v5", [50] * 3, [], 150, None),
    ],
)
def test_lengths_are_frames_or_steps(rlx, tmp_path, env_id, lengths, keys, steps, said):
    outcome = rlx("plot", log(tmp_path, env_id, lengths), "csv=out.csv", "terminal=true", *keys)
    assert int(csv_rows(tmp_path / "out.csv")[-1]["timesteps"]) == steps
    assert said in outcome.err if said else outcome.err == ""


def test_a_report_notes_a_guessed_unit(rlx, tmp_path):
    assert "lengths=steps" in rlx("report", log(tmp_path, "PongNoFrameskip-v4", [9000] * 3)).out


@pytest.mark.parametrize(
    ("body", "cause"),
    [
        ("r,l,t,fuel-9.5,100,1.25,0.5-8.5,100,2.5,0.25", "dropped line 2 ("),
        ("r,l\n1.5,10\n2.5,10\n", "(line 2: 'r,l') have no t (the time in seconds)"),
        ("r,l,won\n1.5,10,1\n2.5,10,0\n", "have no t"),
        ("reward;time\n1,5;10\n", "have no l (the length)"),
    ],
)
def test_a_log_without_rows_is_refused_with_the_real_cause(rlx, tmp_path, body, cause):
    outcome = rlx("plot", write(tmp_path / "0.monitor.csv", header() + body))
    assert outcome.code == 2
    assert cause in outcome.err
    assert "killed" not in outcome.err
    assert "has ended yet" not in outcome.err


def test_rows_below_a_column_line_without_a_line_end_are_kept(rlx, tmp_path):
    body = "r,l,t,fuel-9.5,100,1.25,0.5\n-8.5,100,2.5,0.25\n"
    outcome = rlx("plot", write(tmp_path / "0.monitor.csv", header() + body), "csv=out.csv")
    assert "line ends were lost" in outcome.err
    assert [row["r"] for row in csv_rows(tmp_path / "out.csv")] == ["-8.5"]
