"""Stable-Baselines3 agents, live or saved. Only ``torch_actor`` and ``torch_rebuild`` import torch at the top.

``live`` and ``saved`` each build an ``agent.SB3Policy``, which has two parts. Its *input steps* (``inputs``) repeat the
normalisation and frame stack of training. Its *actor* (``numpy_actor`` or ``torch_actor``) runs the network. ``trace``
and ``gym_trace`` refuse an agent whose normalisation statistics were forgotten.
"""
