"""Saved policies: finding, loading and exporting them. Start with loading.py.

loading.py         From a command's arguments to a `Policy` (see rlx/algorithms/policy.py)
files.py           Which files belong to a policy
saved_model.py     Reading a model.zip, and rebuilding its model
normalizer.py      Reading a VecNormalize, and finding that of a plain SB3 model
compatibility.py   Whether a model fits an environment or another model
rules.py           Hand-written policies, and `random`
warm_start.py      `init=`
export.py          From a saved policy to a checked file, in either format
export_check.py    The inputs and outputs of an exported file, and the episodes that check it
export_wrappers.py The wrappers that an exported file can hold
export_onnx.py     The ONNX file, which is a trace of export_graph.py
export_c.py        The C file, whose function export_c_code.py writes
"""
