"""The public datasets: arrays, sharded streams and generated batches."""
