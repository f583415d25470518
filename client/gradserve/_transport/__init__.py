"""The conversations with the service, written once for both clients."""
