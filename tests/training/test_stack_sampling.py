"""Looking for stalls must never crash the thread that is looked at."""

import subprocess
import sys

PROGRAM = """
import gc, sys, threading, time
from rlx.system.clock import StallWatch

class Garbage:
    def __init__(self):
        self.itself = self

    def __del__(self):
        time.sleep(0.0002)

def shallow(depth):
    return shallow(depth - 1) if depth else time.sleep(0)

def wide(depth, a=0.5, b=0.5, c=0.5):
    return wide(depth - 1) if depth else time.sleep(0)

def sample(watch):
    for count in range(1500):
        gc.collect(0)
        Garbage()
        gc.set_threshold(2 + count % 12)
        watch.poll()
        gc.set_threshold(700)

sampler = threading.Thread(target=sample, args=[StallWatch()])
sampler.start()
while sampler.is_alive():
    shallow(20), wide(9)
assert gc.isenabled()
"""


def test_a_collection_in_the_middle_of_a_sample_is_no_segfault():
    ended = subprocess.run([sys.executable, "-c", PROGRAM], capture_output=True, timeout=100)
    assert (ended.returncode, ended.stderr) == (0, b"")
