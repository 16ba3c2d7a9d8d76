"""Tests of the MVCC store: its conformance suite, stress run, crash sweep and flawed variants."""
