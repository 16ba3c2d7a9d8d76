"""Checkers of recorded histories, and the rules that turn their results into a verdict."""
