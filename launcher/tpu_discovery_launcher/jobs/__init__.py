"""Runs a job on a TPU's workers from an operator's machine, through the system's ssh."""
