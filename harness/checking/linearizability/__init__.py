"""Checks whether operations have a legal sequential order that respects their real-time order."""
