"""Turning the words of a command into a checked, frozen `TrainConfig`. Start with `resolve`.

What the keys are:

    schema.py         TrainConfig and its sections; `traits_of(key)`
    algorithms.py     The `algo` keys and the registry of algorithms
    environments.py   The `env` keys and the registry of families
    sweeps.py         The keys of sweeps and searches
    settings.py       How a key is declared, with its traits

How words become values:

    words.py          Parsing key=value words and a command's flags
    resolver.py       Defaults, then the recipe, then YAML files, then words
    sources.py        The files and generated options that Hydra composes
    hydra_errors.py   Plain messages for what Hydra refuses
    optuna_sweeper.py Pointing users of Hydra's Optuna sweeper to `rlx tune`
    recipes.py        Which entry a task gets: rlx's, RL Zoo's, or that of a Zoo file
    zoo.py            Reading a user's RL Zoo file
    general_recipe.py Values for any other task, from its spaces and the budget
    interpolation.py  `${...}`, without storing a secret (secrets.py)
    changes.py        Words on top of a stored config, for a resume or a fork
    rules.py          The checks that involve several keys

What a config is turned into:

    hydra_job.py      A run's .hydra/ folder and Hydra's callbacks
    sbatch.py         The options of a SLURM job

Nothing here loads torch or a simulator.
"""

from collections.abc import Sequence
from typing import TYPE_CHECKING

if TYPE_CHECKING:
    from rlx.config.schema import TrainConfig


def resolve(words: Sequence[str], *, saved: "TrainConfig | None" = None) -> "TrainConfig":
    """Return the config that some key=value words ask for. Bad words raise an InputError.

    The words apply on top of `saved`, the config of a stored run, or else on top of the defaults
    and the recipe. `config.origin(key)` says who set a value.

    This builds no environment, so it leaves out the values of the general recipe. A caller that
    trains, needs Hydra's keys or resolves many jobs uses the `Resolver` behind this.
    """
    # These imports are slow, and every command imports this package. A resume needs no Hydra.
    if saved is None:
        from rlx.config.resolver import resolve_one_run

        return resolve_one_run(words).config
    from rlx.config.changes import changed_config
    from rlx.config.words import parse_words

    return changed_config(saved, parse_words(words))
