"""Systems under test: correct, usable reference implementations.

Engines import nothing from the harness except `crash.failpoint`, and share no code with the checks
that test them.
"""
