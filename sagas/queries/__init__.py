"""Read-only queries about runs."""
