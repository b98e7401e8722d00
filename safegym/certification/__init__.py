"""Certificates: bounds from fresh episodes that hold whatever the dynamics, and what users do with them."""
