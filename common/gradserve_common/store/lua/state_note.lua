-- Make a file that has been stored the state of a running job. Answers nothing if it now is, or `lost` if the
-- attempt no longer counts, or `over_quota`, the quota and the bytes that it would add.
local id, attempt, state, size = unpack(ARGV)
local job = held(id, attempt)
if not job then return {'lost'} end
local earlier, earlier_size, quota = unpack(call('HMGET', job.key, 'state', 'state_bytes', 'quota'))
if earlier == state then return end  -- the answer to an earlier call was lost
local added = size - (earlier_size or 0)
if quota and stored_bytes(job.tenant) + added > tonumber(quota) then return {'over_quota', quota, added} end
drop_state(job)
add_bytes(RESULT_BYTES, job.tenant, size)
call('HSET', job.key, 'state', state, 'state_bytes', size)
spare_attempt(job)
