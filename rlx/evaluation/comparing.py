"""What is scored once a run has finished: its baselines, and its held-out test.

Both are played from the run's saved files, so neither can change what training does.
"""

import contextlib
import dataclasses
import logging
import statistics
from collections.abc import Iterator, Sequence

from rlx.analysis.text import counted
from rlx.config.schema import EvalConfig, TrainConfig
from rlx.evaluation.scoring import EvaluatedEpisode, evaluate, evaluate_rule
from rlx.policies.files import choose_policy_folder
from rlx.policies.loading import SavedPolicy
from rlx.policies.rules import load_rule
from rlx.runs.checkpoints import Checkpoint, best_checkpoint
from rlx.runs.final_scores import (
    Comparison,
    FinalScores,
    Returns,
    baseline_names,
    read_final_scores,
    write_final_scores,
)
from rlx.runs.folder import PolicyFolder, SweepFolder
from rlx.runs.record import IncidentKind
from rlx.runs.run import Run
from rlx.runs.sweep import SearchRecord
from rlx.system.user_code import add_to_module_path

# The seeds of runs lie below this.
_SEED_LIMIT = 2**31

log = logging.getLogger(__name__)


def held_out_config(config: TrainConfig) -> TrainConfig:
    """Return the settings under which an evaluation is the run's test.

    The test has seeds of its own. On those of the evaluations, a variant that changes little would
    repeat the luck by which the checkpoint was chosen.
    """
    episodes = config.eval.episodes or EvalConfig().episodes
    settings = dataclasses.replace(config.eval, kwargs=config.test.kwargs, episodes=episodes)
    seed = (config.seed + _SEED_LIMIT // 2) % _SEED_LIMIT
    return dataclasses.replace(config, eval=settings, seed=seed)


def score_finished_run(
    run: Run, *, with_test: bool, final_episodes: Sequence[EvaluatedEpisode] = ()
) -> None:
    """Add to a run's final scores whatever they lack. A failure costs only a warning.

    `final_episodes` are those of the final evaluation, if the caller has just played it.
    """
    config, scores = run.config, read_final_scores(run)
    add_to_module_path(run.record.working_dir)
    if config.baselines and config.eval.episodes:
        with _noting_failure(run, "The comparison with the baselines"):
            final = choose_policy_folder(run, "latest")
            evaluation = _compare(run, final, config, scores.evaluation, final_episodes)
            write_final_scores(run, scores := FinalScores(evaluation, scores.test))
    if config.test.kwargs and with_test:
        with _noting_failure(run, "The test"):
            chosen = best_checkpoint(run) or choose_policy_folder(run, "latest")
            test = _compare(run, chosen, held_out_config(config), scores.test)
            write_final_scores(run, FinalScores(scores.evaluation, test))


def _compare(
    run: Run,
    folder: PolicyFolder,
    config: TrainConfig,
    stored: Comparison | None,
    episodes: Sequence[EvaluatedEpisode] = (),
) -> Comparison:
    """Play the policy in `folder` and each baseline, unless `stored` has their returns."""
    saved = dataclasses.replace(SavedPolicy.in_folder(run, folder), config=config)
    step = folder.step if isinstance(folder, Checkpoint) else run.record.timesteps
    if stored is None or stored.kwargs != config.eval.kwargs:
        returns = _returns(episodes or evaluate(saved).episodes)
        stored = Comparison(step, config.seed, config.eval.kwargs, returns)
    baselines = {}
    for name, source in baseline_names(config).items():
        if name in stored.baselines:
            baselines[name] = stored.baselines[name]
            continue
        with _noting_failure(run, f"The baseline {name}"):
            rule = load_rule(source, "baselines")
            baselines[name] = _returns(evaluate_rule(rule, saved).episodes)
    return dataclasses.replace(stored, baselines=baselines)


def _returns(episodes: Sequence[EvaluatedEpisode]) -> Returns:
    capped = sum(episode.capped for episode in episodes)
    return Returns([episode.score for episode in episodes], capped)


@contextlib.contextmanager
def _noting_failure(run: Run, subject: str) -> Iterator[None]:
    try:
        yield
    except Exception as error:
        message = f"{subject} failed; the trained policy is not affected. {error}"
        log.warning("%s", message)
        run.note(IncidentKind.EVALUATION_FAILED, run.record.timesteps, message)


def score_winner_on_test(sweep: SweepFolder, search: SearchRecord) -> str | None:
    """Score the test of a search's winner and of the defaults, and describe the result.

    No other run of a search has a test score, so that nobody can choose among them by it.
    """

    def score(folders: list[str]) -> list[float]:
        means = []
        for run in filter(None, (Run.try_open(sweep.path / folder) for folder in folders)):
            with run.lock():
                score_finished_run(run, with_test=True)
            if test := read_final_scores(run).test:
                means.append(test.policy.mean)
        return means

    def on_fresh_seeds(trial: str | None) -> list[str]:
        means = score([run.folder for run in search.fresh if run.trial == trial and run.scores])
        seeds = counted(len(means), "fresh seed")
        return [f"{statistics.fmean(means):.2f} on {seeds}"] if means else []

    parts = [f"{mean:.2f} on the search's seed" for mean in score([str(search.winner)])]
    if not (parts := parts + on_fresh_seeds(search.winner)):
        return None
    defaults = "".join(f" The defaults score {text}." for text in on_fresh_seeds(None))
    return f"Test: trial {search.winner} scores {', and '.join(parts)}.{defaults}"
