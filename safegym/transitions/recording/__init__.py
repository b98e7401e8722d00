"""Recording a log while something else drives the environment."""
