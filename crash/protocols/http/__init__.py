"""HTTP/1.1, framed with h11."""
