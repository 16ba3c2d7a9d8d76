"""Checks transactional isolation in histories of transactions that append to and read lists."""
