"""Tests a third-party job queue from outside its processes."""
