"""Worker processes: how they are forked, what they record and how they are cleaned up."""
