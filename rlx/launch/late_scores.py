"""Adding baselines or a held-out test to a run that has finished, with `rlx resume`."""

from rlx.config.changes import with_env_of
from rlx.config.schema import TrainConfig, parse_config
from rlx.launch import messages
from rlx.runs.final_scores import lacks_final_scores
from rlx.runs.run import Run
from rlx.runs.sweep import is_run_of_search
from rlx.system import objects
from rlx.system.children import kill_descendants_on_exit
from rlx.system.console import print_result
from rlx.system.user_code import add_to_module_path


def add_final_scores(run: Run, resumed: TrainConfig) -> None:
    """Store a resume's `baselines` and `test` keys, and score what the run lacks under them."""
    keys = {key: resumed.to_dict()[key] for key in ("baselines", "test")}
    config = with_env_of(run.config, parse_config(run.record.config | keys))
    if not lacks_final_scores(run, config):
        return
    # These import torch, which a resume with nothing to do must not wait for.
    from rlx.evaluation.comparing import score_finished_run
    from rlx.training.preflight import check_final_scoring

    add_to_module_path(run.record.working_dir)
    with kill_descendants_on_exit(), run.lock():
        check_final_scoring(config)
        objects.save(keys, run.objects)
        run.update(config=run.reload().record.config | keys)
        score_finished_run(run, with_test=not is_run_of_search(run))
    print_result("\n".join(messages.final_score_lines(run)))
