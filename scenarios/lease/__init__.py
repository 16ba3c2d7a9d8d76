"""The `lease` scenario: the workload, checks and flaws of the lease registry."""
