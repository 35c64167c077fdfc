"""The saved format, and the migration of older ones."""
