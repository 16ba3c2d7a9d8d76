"""Runs scenarios under faults, checks their histories and reports the results."""
