"""Planning a sweep, running its jobs, and tuning."""
