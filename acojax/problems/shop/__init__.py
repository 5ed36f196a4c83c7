"""The open shop and the job shop."""
