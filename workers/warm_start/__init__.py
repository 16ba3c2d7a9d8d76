"""Starts a Python command by a fork from a template process that has imported its libraries."""
