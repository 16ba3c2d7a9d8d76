"""The framework of the conformance suites: cases, call timeouts, vector files and results."""
