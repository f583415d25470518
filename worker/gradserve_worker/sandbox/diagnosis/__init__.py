"""From a failure to the job's error, with the user's own line."""
