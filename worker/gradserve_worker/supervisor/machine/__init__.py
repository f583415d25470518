"""What this machine has, and how it is shared out among slots and jobs."""
