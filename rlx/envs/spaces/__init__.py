"""Adapting the spaces that SB3 cannot take. A space that it can take is left as it is."""
