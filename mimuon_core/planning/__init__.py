"""Static planning: which matrices share a bucket, and which rank or thread processes it."""
