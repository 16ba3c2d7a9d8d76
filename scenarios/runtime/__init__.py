"""The `runtime` scenario: a shop that charges each order once, and mails it at most once."""
