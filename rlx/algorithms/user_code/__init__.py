"""Users' callbacks and schedules, and the state of their classes."""
