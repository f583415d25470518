"""What a batch is: decided here for the SDK, the curvature library, files and inline JSON."""
