"""The hooks on a tracked model's saves and deletes."""
