-- Make a file that has been stored the state of a running job. Answers why not, if it cannot be.
local id, attempt, state, size = unpack(ARGV)
local job = held(id, attempt)
if not job then return 'the job is no longer this attempt\'s' end
local earlier, earlier_size, quota = unpack(call('HMGET', job.key, 'state', 'state_bytes', 'quota'))
if earlier == state then return end  -- the answer to an earlier call was lost
if quota and stored_bytes(job.tenant) - (earlier_size or 0) + size > tonumber(quota) then
  return 'it would take your blobs and results past their limit (GRADSERVE_MAX_TENANT_BYTES)'
end
drop_state(job)
add_bytes(RESULT_BYTES, job.tenant, size)
call('HSET', job.key, 'state', state, 'state_bytes', size)
spare_attempt(job)
