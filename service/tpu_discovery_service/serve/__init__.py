"""`tpu-discovery serve`: from flags to a running replica."""
