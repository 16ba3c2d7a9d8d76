"""Derives the footprint of a Postgres request from its parse tree and the server's catalog.

`statements` summarizes SQL text, `catalog` says what its names refer to, `effects` combines the two
with the bound values (`constants`), and `tracker` follows each session's transaction.
"""
