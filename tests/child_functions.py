"""What the children in test_children.py run."""

import os
import time

from rlx.errors import InputError


def refuse(message):
    raise InputError(message)


def evaluate(parent):
    for expression in parent:
        parent.send(eval(expression, {"os": os, "time": time, "refuse": refuse}))
