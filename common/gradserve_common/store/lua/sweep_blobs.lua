-- Claim, for deletion, some blobs that were last used more than `keep` seconds ago and that no kept job names.
local keep = tonumber(ARGV[1])
local cutoff = now - keep
call('ZREMRANGEBYSCORE', SWEPT, '-inf', now - SWEEP_SECONDS)

-- Accepting a job uses its blobs, so only a job from before the cutoff can name such a blob.
local function named_by_old_jobs(tenant)
  local named, at = {}, 0
  while true do
    local id = call('ZRANGE', index_key(tenant, 'all'), at, at)[1]
    if not id or tonumber(call('HGET', job_key(id), 'created_at')) > cutoff then return named end
    note_blobs(id, named)
    at = at + 1
  end
end

local claimed = {}
for _, tenant in ipairs(call('HKEYS', BLOB_BYTES)) do
  local old = call('ZRANGEBYSCORE', uses_key(tenant), '-inf', cutoff, 'LIMIT', 0, 500)
  local named = #old > 0 and named_by_old_jobs(tenant)
  for _, digest in ipairs(old) do
    if named[digest] then
      call('ZADD', uses_key(tenant), cutoff + keep / 2, digest)  -- out of the way of those behind it
    else
      drop_blob(tenant, digest)
      claim_blob(tenant, digest)
      claimed[#claimed + 1] = {tenant, digest}
    end
  end
end
return claimed
