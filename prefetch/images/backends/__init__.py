"""What runs a batch's recorded steps."""
