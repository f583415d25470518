"""What jobs return, and what can be done with it."""
