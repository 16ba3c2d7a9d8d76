"""Writes a result as text, as HTML and into its output directory."""
