"""A local stand-in for Google's APIs. `server.Emulator` runs it, and `cloud.Cloud` steers it."""
