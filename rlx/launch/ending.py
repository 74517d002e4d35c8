# MOVED
# ruff: noqa
from rlx.launch.messages import python_resume_call, resume_command
