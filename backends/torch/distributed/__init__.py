"""Support for parameters that are sharded or replicated over several ranks."""
