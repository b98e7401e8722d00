"""Stable-Baselines3 agents, live or saved. Only ``torch_actor`` imports torch when it is imported."""
