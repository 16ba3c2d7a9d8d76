"""Observation of a process tree's system calls, in any language and without privileges."""
