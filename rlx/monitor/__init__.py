"""Monitor logs: one CSV row for each episode."""
