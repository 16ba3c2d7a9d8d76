"""Postgres as a service."""
