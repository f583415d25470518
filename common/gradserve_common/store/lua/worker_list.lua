-- Each live slot's description, and whether it is busy: with a job of this tenant's, unless that is ''.
local busy, found = {}, {}
for _, id in ipairs(call('ZRANGE', LEASES, 0, -1)) do
  local tenant, slot, slots = unpack(call('HMGET', job_key(id), 'tenant', 'slot', 'slots'))
  for each in string.gmatch(slots or slot, '%S+') do
    if ARGV[1] == '' or ARGV[1] == tenant then busy[each] = 1 end
  end
end
for _, pool in ipairs({'cpu', 'cuda', 'broken'}) do
  for _, slot in ipairs(call('ZRANGEBYSCORE', alive_key(pool), now, '+inf')) do
    found[#found + 1] = {call('HGET', WORKERS, slot), busy[slot] or 0}
  end
end
return found
