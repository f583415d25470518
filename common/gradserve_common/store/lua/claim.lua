-- Start the next job of the tenant that was served longest ago.
local pool, slot, lease, lost_outcome = unpack(ARGV)
call('ZREM', idle_key(pool), slot)

-- A ticket that is delivered again finds its job here, back at the head of its line.
take_back_lapsed(lost_outcome)

local tenant = call('ZRANGE', turns_key(pool), 0, 0)[1]
if not tenant then return end
local turn = call('INCR', COUNTER)
call('HSET', SERVED, tenant, turn)
call('ZADD', turns_key(pool), turn, tenant)

local job = load(call('ZRANGE', line_key(pool, tenant), 0, 0)[1])
local attempt = job.attempts + 1
move(job, 'running', 'attempts', attempt, 'started_at', now, 'slot', slot)
call('ZADD', LEASES, now + lease, job.id)
return {job.id, tenant, attempt, unpack(call('HMGET', job.key, 'request', 'blobs'))}
