"""The end of a search: its table, its verdict, and its winner as a file and as a command."""

import logging
import os
import shlex
from collections.abc import Callable
from typing import Any

from omegaconf import OmegaConf

from rlx.analysis.text import marked_cut
from rlx.config.composition import Composer
from rlx.config.hydra_command import HydraCommand
from rlx.config.overrides import key_of, parse_value
from rlx.config.validation import merged
from rlx.launch.ending import resume_command
from rlx.launch.run_table import run_rows, run_table
from rlx.runs.folder import SweepFolder, find_runs
from rlx.runs.search import SearchRecord
from rlx.runs.sweep import Job, SweepRecord
from rlx.sweeps.tuning.study import StoredStudy
from rlx.system.atomic import replacing
from rlx.system.console import announce, short_path

log = logging.getLogger(__name__)


PlanJob = Callable[[list[str], int], Job]


def unfinished_status(sweep: SweepFolder, search: SearchRecord, signal: int | None) -> int:
    """Say why a search has no result, and return its exit code; 0 if it has one."""
    if search.sweeper:
        announce(run_table(run_rows(list(find_runs(sweep.path)))))
    if signal:
        announce(f"The search is saved. Continue with: {resume_command(sweep)}")
        return 128 + signal
    if not search.complete_trials():
        log.error(
            "No trial reached its end. The last one's failure: %s\nOnce that is mended, try more: "
            "%s tune.trials=%s",
            *(search.trials[-1].failure, resume_command(sweep), 2 * len(search.trials)),
        )
        return 1
    return 0


def announce_study(
    sweep: SweepFolder, record: SweepRecord, study: StoredStudy, plan_job: PlanJob
) -> None:
    """Write and print the best trial of a stored study."""
    from rlx.analysis.report.finalists import capped_episodes

    best, value = study.best()
    results = {"name": "optuna", "best_params": best.params, "best_value": value}
    with replacing(sweep.search_results) as partial:
        OmegaConf.save(OmegaConf.create(results), partial)
    words = plan_job([*study.search.fixed, *best.words], 0).overrides
    own = (each for each in study.search.trials if each.params == best.params)
    capped = sum(capped_episodes(sweep, each.folder, each.scores[-1:]) for each in own)
    score = marked_cut(f"{value:.2f}", capped)
    announce(f"{_next_step(sweep)}\nThe study's best evaluation is {score}, from:")
    announce(HydraCommand.of_line(record.command).repeating(words))


def announce_winner(
    sweep: SweepFolder,
    record: SweepRecord,
    search: SearchRecord,
    plan_job: PlanJob,
    composer: Composer,
) -> None:
    """Print the finalists and the verdict, and write the winner."""
    # Imported late, since SciPy's statistics take a second.
    from rlx.analysis.report.finalists import compare_finalists, finalists_table
    from rlx.analysis.report.text import as_columns

    finals = compare_finalists(search, resume_command(sweep), sweep)
    winner = next(each for each in search.trials if each.folder == finals.winner)
    words = plan_job([*search.fixed, *winner.words], 0).overrides
    with replacing(sweep.winner) as partial:
        partial.write_text(_as_config(sweep, record, composer, words), encoding="utf-8")
    announce(f"{as_columns(finalists_table(finals))}\n\n{finals.verdict}\n\n{_next_step(sweep)}")
    announce(f"Trial {winner.folder} is in {short_path(sweep.winner)}, and this trains it:")
    announce(HydraCommand.of_line(record.command).repeating(words))


def _next_step(sweep: SweepFolder) -> str:
    return f"Next: rlx report {shlex.quote(short_path(sweep.path))}"


def _as_config(
    sweep: SweepFolder, record: SweepRecord, composer: Composer, words: list[str]
) -> str:
    """A primary config for Hydra that stands for some overrides."""
    command = HydraCommand.of_line(record.command)
    added, overridden, deletions = [], [], [word for word in words if word.startswith("~")]
    values: dict[str, Any] = {}
    for word in (word for word in words if word not in deletions):
        key, value = key_of(word), parse_value("key", word.partition("=")[2])
        if composer.is_group(key) and not isinstance(value, dict):
            is_new = word.startswith("+") and not word.startswith("++")
            added += [{key: value}] * is_new
            overridden += [{f"override {key}": value}] * (not is_new)
        else:
            for name in reversed(key.split(".")):
                value = {name: value}
            values = merged(values, value)
    hydra: dict[str, Any] = {"mode": "RUN"} if "search" in map(key_of, words) else {}
    if folder := command.flags.get("--config-dir"):
        hydra["searchpath"] = [f"file://{os.path.join(record.working_dir, folder)}"]
    values |= {"hydra": hydra} if hydra else {}
    defaults = [command.config_name, *added, *overridden, "_self_"]
    use = ["rlx", "train", "--config-dir", short_path(sweep.path), "--config-name", "best"]
    comment = shlex.join([*use, *deletions]).replace("\n", "\n# ")
    return f"# {comment}\n" + OmegaConf.to_yaml({"defaults": defaults} | values)
