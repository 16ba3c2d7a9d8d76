"""List-append transactions: the workload for the isolation checker, and a scenario on Postgres."""
