-- Take the oldest files out of a tenant's cache, until that is within `bound`, and `wanted` bytes fit in the quota.
-- First the result of the job `downloaded` joins it. Answers the files to delete, and whether there may be more.
local tenant, bound, quota, wanted, downloaded = unpack(ARGV)
local AT_ONCE = 200

local job = downloaded ~= '' and load(downloaded)
if job and job.tenant == tenant and #cjson.decode(job.head).tags == 0 and call('HEXISTS', job.key, 'stays') == 0 then
  local size = call('HGET', job.key, 'result_bytes')
  if size then enter_cache(tenant, job.id, size, now) end
end

local cached, lacking = bytes_of(CACHE_BYTES, tenant), stored_bytes(tenant) + wanted - quota
local excess = math.max(cached - bound, lacking <= cached and lacking or 0)  -- nothing goes if that would not help
local blobs, results, in_use, passed = {}, {}, {}, 0

for _, id in ipairs(excess > 0 and call('SMEMBERS', borrowers_key(tenant)) or {}) do
  local status = call('HGET', job_key(id), 'status')
  if status == 'queued' or status == 'running' then note_blobs(id, in_use) else call('SREM', borrowers_key(tenant), id) end
end

while excess > 0 and #blobs + #results < AT_ONCE do
  local name, time = unpack(call('ZRANGE', cache_key(tenant), passed, passed, 'WITHSCORES'))
  if not name or tonumber(time) > tonumber(now) then break end
  local is_blob = string.find(name, ':')
  if not is_blob then in_use[name] = reader_of(name) end
  if in_use[name] then
    passed = passed + 1
  elseif is_blob then
    excess = excess - (call('HGET', sizes_key(tenant), name) or 0)
    drop_blob(tenant, name)
    claim_blob(tenant, name)
    blobs[#blobs + 1] = name
  else
    job = load(name)
    if job then
      excess = excess - call('HGET', job.key, 'result_bytes')
      evict_result(job)
      results[#results + 1] = {job.id, tonumber(job.attempts)}
    end
  end
  if not in_use[name] then call('ZREM', cache_key(tenant), name) end  -- whatever has become of it
end
return {blobs, results, #blobs + #results == AT_ONCE and 1 or 0, stored_bytes(tenant)}
