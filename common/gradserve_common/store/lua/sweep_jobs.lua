-- Claim, for deletion, some of the jobs that ended or were last used more than `keep` seconds ago. Answers each with
-- its tenant.
local found = {}
for _, id in ipairs(call('ZRANGEBYSCORE', ENDED, '-inf', now - ARGV[1], 'LIMIT', 0, 500)) do
  if reader_of(id) then
    call('ZADD', ENDED, now, id)
  else
    call('HSET', job_key(id), 'forgetting', 1)
    found[#found + 1] = {load(id).tenant, id}
  end
end
return found
