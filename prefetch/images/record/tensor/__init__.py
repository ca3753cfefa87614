"""Records torch's calls, on tensors that have no values yet."""
