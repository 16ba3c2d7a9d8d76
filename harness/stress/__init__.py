"""The stress run: workers run freely under seeded faults."""
