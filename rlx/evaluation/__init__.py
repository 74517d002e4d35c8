"""Playing in an environment: scoring a policy, recording videos, and `rlx check`."""
