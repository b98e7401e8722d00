"""The parts of ``certify_mean``: its question, its tally, its result and the result's file."""
