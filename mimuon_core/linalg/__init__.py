"""Singular values, their gap, and Newton-Schulz in its three variants."""
