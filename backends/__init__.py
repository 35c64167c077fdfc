"""Per-library overrides of the primitives that the Array API lacks or runs slowly."""
