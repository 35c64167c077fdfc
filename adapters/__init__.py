"""Adapters that expose the core as an optimizer in each framework's conventions."""
