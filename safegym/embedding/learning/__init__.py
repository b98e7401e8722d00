"""One step of a system, learned from a log. ``dynamics.py`` puts the parts together.

Unlike the rest of safegym, arrays here are column-first. Shapes use these letters:

    n  rows of a batch or of the log      d  columns of the state      m  columns of the action
    D  encoded inputs z = (x, u)          S  successors of each row    k  principal components

A *donor* is the logged transition whose residual a simulated step reuses. ``member_ids`` says which member of the
ensemble steps each row: ``(n,)`` integers, or one integer for all.
"""
