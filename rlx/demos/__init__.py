"""Starting a run from demonstrations. `start.start_from_demos` is the whole procedure.

`sources` finds what `demos.source` names: a demonstrator, which `playing` lets act, or a recording,
which `recordings` reads. Both give `Transitions`, from which an `imitation.Imitation` learns.
"""
