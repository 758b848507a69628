"""What runs on an operator's machine: it gets TPUs, and runs jobs on them."""
