"""This project's own workers. Their package's name does not clash with any of ninelives."""
