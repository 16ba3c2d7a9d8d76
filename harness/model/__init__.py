"""The data that every layer shares: scenarios, histories, schedules, transcripts and results."""
