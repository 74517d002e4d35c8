"""`rlx record`: record a video of a saved policy, or show it in a window."""

from rlx.api.evaluation import RecordOptions, record
from rlx.cli.arguments import parse_arguments
from rlx.policies.loading import one_path, split_policy_overrides

USAGE = """\
usage: rlx record RUN [key=value...]
       rlx record MODEL.zip env=NAME [key=value...]

Records a video of one episode at true speed. What is left out is taken from the run.
For an environment that cannot render: rlx eval RUN trace=FILE.csv, then rlx plot FILE.csv."""


def main(arguments: list[str]) -> int:
    """Record a video of a saved policy."""
    overrides, arguments = split_policy_overrides(arguments)
    paths, options = parse_arguments(RecordOptions, arguments, USAGE)
    keywords = dict(vars(options))
    print(record(one_path(paths), keywords.pop("out"), *overrides, **keywords))
    return 0
