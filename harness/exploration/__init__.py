"""Exploration: trying a fault at every point and the workers in every order."""
