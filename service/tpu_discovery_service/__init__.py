"""The tpu-discovery service. Of these modules, only the emulator as documented is public."""
