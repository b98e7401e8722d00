"""The plots of a result, each drawn on a matplotlib axis.

``plot_data`` puts the different kinds of result into one form. ``slices`` evaluates that on a grid, for ``maps`` and
``trajectories``. The other modules each draw one or two plots, with the colours and helpers of ``style``.
"""
