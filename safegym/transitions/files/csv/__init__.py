"""Logs as CSV files."""
