"""One module for each verb, which turns flags into a call and its result into an exit status.

`tpu-discovery --help` loads them all, so each imports its slow parts, such as Google's libraries, as it runs.
"""
