-- The size of all of a tenant's blobs.
return call('HGET', BLOB_BYTES, ARGV[1]) or 0
