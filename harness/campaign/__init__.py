"""Campaigns: the matrix of stress runs and explorations in a TOML file, and its one verdict."""
