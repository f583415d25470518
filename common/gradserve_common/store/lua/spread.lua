-- Queue a job for each of these ids, to make one pass over a share of a running job's batches. That job gives up its
-- slot until they have ended. Answers how many of them need a ticket, unless the attempt no longer counts.
local id, attempt, stage = unpack(ARGV, 1, 3)
local shares = {unpack(ARGV, 4)}
local job = held(id, attempt)
if not job then return end

release_shares(job)
release_slot(job)
spare_attempt(job)
local version, quota, earlier = unpack(call('HMGET', job.key, 'version', 'quota', 'all_shares'))
local listed = table.concat(shares, ' ')
call('HSET', job.key, 'stage', stage, 'shares', listed, 'all_shares', (earlier or '') .. ' ' .. listed)
await_shares(job, #shares)

local unheard = 0
for number, share_id in ipairs(shares) do
  local head = string.gsub(job.head, id, share_id, 1):sub(1, -2) .. ', "parent": "' .. id .. '"}'
  local share = {
    id = share_id, key = job_key(share_id), tenant = job.tenant, device = job.device, pool = job.pool, parent = id,
  }
  -- Its request and its blobs are its parent's.
  accept(share, head, 'version', version, 'request', '', 'blobs', '', 'once', '', 'quota', quota,
    'parent', id, 'share', number - 1, 'stage', stage)
  call('SADD', readers_key(share_id), id)
  if not ring_bell(job.pool) then unheard = unheard + 1 end
end
return unheard
