"""Making batches: in worker processes, or with no workers in the caller's own."""
