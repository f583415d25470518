-- Each live slot's description, and whether it is busy.
local busy, found = {}, {}
for _, id in ipairs(call('ZRANGE', LEASES, 0, -1)) do busy[call('HGET', job_key(id), 'slot')] = 1 end
for _, pool in ipairs({'cpu', 'cuda', 'broken'}) do
  for _, slot in ipairs(call('ZRANGEBYSCORE', alive_key(pool), now, '+inf')) do
    found[#found + 1] = {call('HGET', WORKERS, slot), busy[slot] or 0}
  end
end
return found
