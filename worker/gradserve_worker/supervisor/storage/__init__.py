"""A worker's use of the blob storage."""
