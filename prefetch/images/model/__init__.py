"""The values that the other folders pass to each other, and the contracts between them."""
