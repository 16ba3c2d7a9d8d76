"""Renders a result and its history as one self-contained HTML page."""
