"""The end of a search: its table, its verdict, and its winner as a file and as a command."""

import logging
import os
import shlex
from typing import Any

from omegaconf import OmegaConf

from rlx.config.composition import Composer, lenient
from rlx.config.hydra_command import HydraCommand
from rlx.config.overrides import key_of, parse_value
from rlx.config.validation import merged
from rlx.launch.ending import resume_command
from rlx.launch.run_table import run_rows, run_table
from rlx.runs.folder import SweepFolder, find_runs
from rlx.runs.search import SearchRecord, Trial
from rlx.runs.sweep import SweepRecord
from rlx.sweeps.planning import plan_job
from rlx.sweeps.tuning.study import StoredStudy, Study
from rlx.system.atomic import replacing
from rlx.system.console import announce, short_path

log = logging.getLogger(__name__)


def conclude(
    sweep: SweepFolder,
    record: SweepRecord,
    study: Study,
    composer: Composer,
    signal: int | None,
    has_given_up: bool,
) -> int:
    """Show what a search has found, and return the exit code."""
    search, command = study.search, HydraCommand.of_line(record.command)
    if search.sweeper:
        announce(run_table(run_rows(list(find_runs(sweep.path)))))
    if signal:
        announce(f"The search is saved. Continue with: {resume_command(sweep)}")
        return 128 + signal
    if not search.complete_trials():
        log.error(
            "No trial reached its end; the last failed with: %s\nOnce that is mended, try more: "
            "%s tune.trials=%s",
            *(search.trials[-1].failure, resume_command(sweep), 2 * len(search.trials)),
        )
        return 1
    if has_given_up:
        log.error("More trials have failed than hydra.sweeper.max_failure_rate allows.")
    report = f"Next: rlx report {shlex.quote(short_path(sweep.path))}"
    if isinstance(study, StoredStudy):
        best, value = study.best()
        results = {"name": "optuna", "best_params": best.params, "best_value": value}
        with replacing(sweep.search_results) as partial:
            OmegaConf.save(OmegaConf.create(results), partial)
        announce(f"{report}\nThe study's best evaluation is {value:.2f}, from:")
        announce(command.repeating(_words(composer, search, best)))
        return int(has_given_up)
    # Imported late, since SciPy's statistics take a second.
    from rlx.analysis.report.finalists import compare_finalists, finalists_table
    from rlx.analysis.report.text import as_columns

    finals = compare_finalists(search, resume_command(sweep))
    winner = next(each for each in search.trials if each.folder == finals.winner)
    words = _words(composer, search, winner)
    with replacing(sweep.winner) as partial:
        partial.write_text(_as_config(sweep, command, composer, words), encoding="utf-8")
    announce(f"{as_columns(finalists_table(finals))}\n\n{finals.verdict}\n\n{report}")
    announce(f"Trial {winner.folder} is in {short_path(sweep.winner)}, and this trains it:")
    announce(command.repeating(words))
    return 0


def _words(composer: Composer, search: SearchRecord, trial: Trial) -> list[str]:
    return plan_job(composer, [*search.fixed, *map(lenient, trial.words)], 0).overrides


def _as_config(
    sweep: SweepFolder, command: HydraCommand, composer: Composer, words: list[str]
) -> str:
    """A primary config for Hydra that stands for some overrides."""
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
        hydra["searchpath"] = [f"file://{os.path.abspath(folder)}"]
    values |= {"hydra": hydra} if hydra else {}
    defaults = [command.config_name, *added, *overridden, "_self_"]
    use = ["rlx", "train", "--config-dir", short_path(sweep.path), "--config-name", "best"]
    comment = shlex.join([*use, *deletions]).replace("\n", "\n# ")
    return f"# {comment}\n" + OmegaConf.to_yaml({"defaults": defaults} | values)
