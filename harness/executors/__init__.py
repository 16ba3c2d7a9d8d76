"""Executors, which run independent jobs in local processes or on an existing Dask cluster."""
