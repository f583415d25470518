-- Start the next job of the tenant that has used the fewest seconds.
local pool, slot, lease, lost_outcome = unpack(ARGV)
call('ZREM', idle_key(pool), slot)

-- A ticket that is delivered again finds its job here, back at the head of its line.
take_back_lapsed(lost_outcome)

pool_clock(pool)
local tenant, used = unpack(call('ZRANGE', turns_key(pool), 0, 0, 'WITHSCORES'))
if not tenant then return end
call('HSET', seconds_key(pool), ':clock', used, tenant, used)

local job = load(call('ZRANGE', line_key(pool, tenant), 0, 0)[1])
local attempt = job.attempts + 1
move(job, 'running', 'attempts', attempt, 'started_at', now, 'slot', slot)
-- It counts as long as the tenant's last until it proves otherwise, or one tenant would get all slots that are free.
charge(job, math.max(0.001, tonumber(call('HGET', seconds_key(pool), tenant .. ':last') or 0)))
call('ZADD', LEASES, now + lease, job.id)
return {job.id, tenant, attempt, unpack(call('HMGET', job.key, 'request', 'blobs'))}
