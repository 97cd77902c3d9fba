"""Loading and saving, for many runs at once. This package contains all raw SQL and no workflow rules."""
