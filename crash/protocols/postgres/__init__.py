"""The Postgres frontend/backend protocol, version 3."""
