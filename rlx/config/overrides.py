# MOVED
# ruff: noqa
from rlx.config.words import (
    as_word,
    concealed_word,
    concealed_words,
    flag_error,
    key_of,
    masked_command,
    masked_word,
    parse_value,
    warn_of_repeated_groups,
)
