"""Saved policies: finding, loading and exporting them. Start with loading.py.

loading.py         From a command's arguments to a `Policy` (see rlx/algorithms/policy.py)
files.py           Which files belong to a policy
saved_model.py     Reading a model.zip, and rebuilding its model
normalizer.py      Reading a VecNormalize, and finding that of a plain SB3 model
compatibility.py   Whether a model fits an environment or another model
rules.py           Hand-written policies, and `random`
warm_start.py      `init=`
export.py          Writing and checking an ONNX file, which traces export_graph.py
"""
