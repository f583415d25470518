-- Accept a job. After the named arguments come its blobs: a digest, then its size if it has just been stored.
local version, tenant, id, head, request, device, once, fingerprint, inputs, stays, max_queued, age, quota, retention,
  devices, resumes, description, sweep = unpack(ARGV, 1, 18)
local FIRST_BLOB = 19

if once ~= '' then
  local earlier = call('GET', once_key(tenant, once))
  if earlier then
    if call('HGET', job_key(earlier), 'fingerprint') ~= fingerprint then return {'conflict', earlier} end
    return {'repeated', view(earlier)}
  end
end

for input in string.gmatch(inputs, '%x+') do
  local earlier = load(input)
  if not earlier or earlier.tenant ~= tenant or call('HEXISTS', earlier.key, 'forgetting') == 1 then
    return {'no_result', {input, 'unknown'}}
  end
  if input == resumes and earlier.status ~= 'queued' and earlier.status ~= 'running' then
    if call('HEXISTS', earlier.key, 'state') == 0 then return {'no_result', {input, 'no_state'}} end
  elseif earlier.status ~= 'succeeded' then
    return {'no_result', {input, earlier.status}}
  elseif cjson.decode(earlier.head).result_evicted then
    return {'no_result', {input, 'evicted'}}
  end
end

local pool = device ~= 'auto' and device or has_workers('cuda') and 'cuda' or 'cpu'
-- With no worker at all, or one that is starting, the job waits: a scheduler may be about to bring one.
if devices ~= '1' and has_workers(pool) and widest(pool) < tonumber(devices) then
  if call('ZCOUNT', STARTING, now, '+inf') == 0 then return {'too_wide', {pool, widest(pool)}} end
end

-- Room is not to be made at the job's own cost, here or when its missing blobs are uploaded.
local function hold_inputs()
  for input in string.gmatch(inputs, '%x+') do call('ZADD', cache_key(tenant), 'XX', now + HOLD_SECONDS, input) end
end

local stored, sizes, missing = {}, {}, {}
for i = FIRST_BLOB, #ARGV, 2 do
  local digest = ARGV[i]
  stored[digest] = ARGV[i + 1] ~= '' and ARGV[i + 1] or nil
  sizes[digest] = stored[digest] or call('HGET', sizes_key(tenant), digest) or nil
  if not sizes[digest] then missing[#missing + 1] = digest end
end

local objection = objection_to(tenant, stored, age, quota)
if not objection and stored_bytes(tenant) >= tonumber(quota) then objection = {'over_quota', 1} end  -- for its result
if objection then
  for digest in pairs(sizes) do  -- room is not to be made at the job's own cost
    call('ZADD', cache_key(tenant), 'XX', now + HOLD_SECONDS, digest)
  end
  hold_inputs()
  return objection
end

local blobs, cached_at = {}, held_if(retention)
if cached_at and #missing == 0 then cached_at = now end
for i = FIRST_BLOB, #ARGV, 2 do
  local digest = ARGV[i]
  if sizes[digest] then
    use_blob(tenant, digest, sizes[digest], cached_at)
    blobs[#blobs + 1] = digest .. ' ' .. sizes[digest]
  end
end
if #missing > 0 then
  hold_inputs()
  return {'blob_missing', missing}
end
if call('ZCARD', index_key(tenant, 'status:queued')) >= tonumber(max_queued) then return {'queue_full', 0} end

local job = {id = id, key = job_key(id), tenant = tenant, device = device, pool = pool, sweep = sweep ~= '' and sweep}
accept(job, head, 'version', version, 'request', request, 'blobs', table.concat(blobs, ' '), 'once', once,
  'fingerprint', fingerprint, 'quota', quota)
if devices ~= '1' then call('HSET', job.key, 'devices', devices) end
if job.sweep then call('HSET', job.key, 'sweep', sweep) end
if resumes ~= '' then call('HSET', job.key, 'resumes', resumes) end
if description ~= '' then call('HSET', job.key, 'description', description) end
if cached_at then call('SADD', borrowers_key(tenant), id) end
if stays == '1' then call('HSET', job.key, 'stays', 1) end
if inputs ~= '' then call('HSET', job.key, 'inputs', inputs) end
for input in string.gmatch(inputs, '%x+') do
  call('SADD', readers_key(input), id)
  renew_result(tenant, input)
end
if once ~= '' then call('SET', once_key(tenant, once), id) end

return {ring_bell(job.pool) and 'accepted' or 'needs_ticket', view(id)}
