"""A local stand-in for the Cloud TPU API. `server.Emulator` runs it, and `cloud.Cloud` steers it."""
