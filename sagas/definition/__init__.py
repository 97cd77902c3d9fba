"""What a workflow class declares."""
