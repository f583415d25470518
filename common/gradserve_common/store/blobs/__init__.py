"""Each tenant's blobs and results, and the room that they take."""
