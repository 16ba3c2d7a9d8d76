"""The proxy between workers and their service."""
