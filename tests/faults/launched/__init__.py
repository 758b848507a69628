"""Jobs that `tpu-discovery run` starts, through faults of their links, watchers, workers and TPUs."""
