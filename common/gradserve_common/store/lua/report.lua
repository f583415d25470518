-- Renew an attempt's lease and note its progress. Answers whether the attempt should go on.
local id, attempt, lease, progress = unpack(ARGV)
local job = held(id, attempt)
if not job then return 0 end
call('ZADD', LEASES, now + lease, id)
if now - job.started_at > tonumber(call('HGET', job.key, 'charged') or 0) then charge(job, now - job.started_at) end
if call('HGET', job.key, 'progress') ~= progress then
  call('HSET', job.key, 'progress', progress)
  call('PUBLISH', CHANGES, id)
end
return 1
