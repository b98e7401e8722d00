"""Checks that the optimisations of a run give the same episodes as the plain schedule in ``rollouts.schedule``.

``supervisor`` runs them all: ``agent`` for the agent, and ``env_state`` and ``env_replay`` for the environment.
"""
