"""From one learned step to the probability of success over many. ``choice.py`` picks the solver.

Solvers take batch-first product states ``(n, d + w)``, and give outcome shares ``(3, n)``: see ``safety.py``. A *path*
is one simulated episode. A step is *covered* if it lies within the log's support.
"""
