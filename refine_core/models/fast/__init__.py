"""The fast path: packing, attention, the key-value cache and chunked log-probabilities."""
