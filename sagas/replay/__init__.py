"""Executes a body against its journal, in memory."""
