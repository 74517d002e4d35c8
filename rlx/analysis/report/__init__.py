"""`rlx report`: comparing configurations over their seeds.

`comparison` does so within each environment, and `aggregate` across environments. `formats`,
`html` and `figures` present the result.
"""
