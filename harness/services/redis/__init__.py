"""Redis and Valkey as a service."""
