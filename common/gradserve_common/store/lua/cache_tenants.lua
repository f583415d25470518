-- Those that have something in their cache.
return call('HKEYS', CACHE_BYTES)
