"""The operations that the interfaces call."""
