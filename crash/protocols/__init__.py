"""Wire protocols: splits traffic into requests and formats them as text. No module does I/O."""
