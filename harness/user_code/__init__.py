"""Loads and calls the user's code, and finds its source files."""
