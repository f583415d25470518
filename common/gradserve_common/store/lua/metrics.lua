-- For one tenant, or for all if it is '': its counters and the size of its blobs, its results and its cache.
local found = {}
for _, tenant in ipairs(tenants_shown(ARGV[1])) do
  found[#found + 1] = {
    tenant, call('HGETALL', metrics_key(tenant)),
    bytes_of(BLOB_BYTES, tenant), bytes_of(RESULT_BYTES, tenant), bytes_of(CACHE_BYTES, tenant),
  }
end
return found
