"""Compares final states with those of fault-free runs, apart from generated ids and times."""
