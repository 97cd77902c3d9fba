"""The functions that a body calls."""
