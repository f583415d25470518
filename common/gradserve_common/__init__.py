"""What the client, the service and the worker share."""
