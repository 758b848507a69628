"""What stands between the socket and Flask: connections and the response cache. It knows HTTP, not TPUs."""
