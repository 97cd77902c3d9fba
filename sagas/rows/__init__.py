"""Reading and writing the fields of a tracked row."""
