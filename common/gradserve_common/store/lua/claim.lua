-- Start the next job of the tenant that has used the fewest seconds. The slot's worker has so many `devices`.
local pool, slot, devices, lease, lost_outcome = unpack(ARGV)
local MOST_PASSED_OVER = 100  -- jobs in one line that need more devices
call('ZREM', idle_key(pool), slot)

-- A ticket that is delivered again finds its job here, back at the head of its line.
take_back_lapsed(lost_outcome)

local function first_that_fits(tenant)
  for place = 0, MOST_PASSED_OVER do
    local id = call('ZRANGE', line_key(pool, tenant), place, place)[1]
    local job = id and load(id)
    if not job or job.devices <= tonumber(devices) then return job end
  end
end

pool_clock(pool)
local job, tenant, used
for turn = 0, math.huge do
  tenant, used = unpack(call('ZRANGE', turns_key(pool), turn, turn, 'WITHSCORES'))
  if not tenant then return end
  job = first_that_fits(tenant)
  if job then break end
end
call('HSET', seconds_key(pool), ':clock', math.max(used, pool_clock(pool)), tenant, used)

local attempt = job.attempts + 1
move(job, 'running', 'attempts', attempt, 'started_at', now, 'slot', slot)
-- It counts as long as the tenant's last until it proves otherwise, or one tenant would get all slots that are free.
charge(job, math.max(0.001, tonumber(call('HGET', seconds_key(pool), tenant .. ':last') or 0)))
call('ZADD', LEASES, now + lease, job.id)

local state, share, stage, all_shares = unpack(call('HMGET', job.key, 'state', 'share', 'stage', 'all_shares'))
local request, blobs, parents_state = unpack(call('HMGET', job_key(job.parent or job.id), 'request', 'blobs', 'state'))
state = state or (job.resumes and call('HGET', job_key(job.resumes), 'state'))
return {job.id, tenant, attempt, request, blobs, job.devices, state, job.parent and parents_state, share, stage, job.shares,
  all_shares}
