"""Networks that configurations name by import path, which therefore never move."""
