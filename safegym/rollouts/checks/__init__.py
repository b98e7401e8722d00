"""Checks that the fast ways to run episodes give what the plain way would. ``rollouts.schedule`` defines both."""
