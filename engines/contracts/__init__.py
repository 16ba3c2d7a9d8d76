"""mdbase data contracts: loading, digests, and projection of records into contract views."""
