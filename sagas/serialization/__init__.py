"""Values, exceptions and calls as stored text."""
