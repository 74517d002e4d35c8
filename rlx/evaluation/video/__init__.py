"""Recording a video of a policy."""
