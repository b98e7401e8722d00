"""One self-contained page for a result. Each of its plots is also a call that draws on a matplotlib axis."""

from safegym.report.plots.bounds import plot_bounds, plot_calibration
from safegym.report.plots.by_step import plot_failures, plot_horizon
from safegym.report.plots.finite_mdp import plot_course, plot_risk
from safegym.report.plots.maps import plot_map
from safegym.report.plots.margins import plot_margins
from safegym.report.plots.means import plot_mean_bounds, plot_totals
from safegym.report.plots.proofs import plot_proof
from safegym.report.plots.rare import plot_levels
from safegym.report.plots.signals import plot_signals
from safegym.report.plots.sweeps import plot_sweep
from safegym.report.plots.training import plot_training
from safegym.report.plots.trajectories import plot_trajectories
from safegym.report.writing import write_report

__all__ = [
    "plot_bounds",
    "plot_calibration",
    "plot_course",
    "plot_failures",
    "plot_horizon",
    "plot_levels",
    "plot_map",
    "plot_margins",
    "plot_mean_bounds",
    "plot_proof",
    "plot_risk",
    "plot_signals",
    "plot_sweep",
    "plot_totals",
    "plot_training",
    "plot_trajectories",
    "write_report",
]
