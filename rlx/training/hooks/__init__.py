"""Work that is done between iterations: evaluation, video and progress."""
