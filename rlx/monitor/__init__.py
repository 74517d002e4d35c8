"""Writing and reading Monitor logs, SB3's CSV format with one row for each episode.

A log starts with a JSON header and a line of column names. The three required columns are `r`
(the episode's return), `l` (its length) and `t` (seconds since the header's `t_start`):

    #{"t_start": 1700000000.0, "env_id": "CartPole-v1"}
    r,l,t
    21.0,21,0.013
"""
