"""Working out a run's record from the rest of its folder."""

import contextlib
import dataclasses
from typing import Any

from rlx.runs.checkpoints import list_checkpoints
from rlx.runs.evaluations import Evaluation, read_evaluations
from rlx.runs.folder import RunFolder
from rlx.runs.recent import read_recent
from rlx.runs.record import DamagedRecord, RunRecord, RunState, read_record
from rlx.runs.run import read_incidents


def progress_on_disk(run: RunFolder, record: RunRecord) -> dict[str, Any]:
    """The fields of run.json that say how far the checkpoints and the logs have got."""
    recent, saved = read_recent(run, record.scored_after), list_checkpoints(run)[-1:]
    last = last_evaluation(run, record)
    return {
        "timesteps": saved[0].step if saved else 0,
        "elapsed": saved[0].facts().get("elapsed", 0.0) if saved else 0.0,
        "episodes": recent.episodes,
        "score": recent.score,
        "evaluation": last.mean if last else None,
        "success_rate": recent.success_rate,
        "evaluation_success_rate": last.success_rate if last else None,
    }


def last_evaluation(run: RunFolder, record: RunRecord) -> Evaluation | None:
    """A run's last evaluation, unless that was made under other settings, as a parent's is."""
    own = [each for each in read_evaluations(run) if each.step > record.evaluated_after]
    return own[-1] if own else None


def spare_record(run: RunFolder) -> RunRecord | None:
    """The newest copy of run.json that a checkpoint has, brought up to date."""
    for checkpoint in reversed(list_checkpoints(run)):
        with contextlib.suppress(DamagedRecord):
            record = read_record(RunFolder(checkpoint.path))
            reason = checkpoint.facts().get("finish_reason")
            is_done = run.model.exists() and (reason or checkpoint.step >= record.total_timesteps)
            return dataclasses.replace(
                record,
                state=RunState.FINISHED if is_done else RunState.INTERRUPTED,
                finish_reason=reason,
                incidents=read_incidents(run) or record.incidents,
                **progress_on_disk(run, record),
            )
    return None
