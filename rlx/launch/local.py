# OLD: use rlx.launch.start.train_here
# ruff: noqa
# mypy: ignore-errors
def launch(run, node, config, caller):
    from rlx.launch.start import Launch, Run, train_here

    return train_here(Launch(Run.open(run.path), config, caller), node)
