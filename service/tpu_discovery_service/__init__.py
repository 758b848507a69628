"""The tpu-discovery service. Its interface is the command line and HTTP; these modules are private."""
