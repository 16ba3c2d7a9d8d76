"""The public functions, one module for each, and the modules that they share."""
