-- Why a tenant's jobs wait. For each pool where it has one queued: the slots, how many are free, and how many it holds.
-- Then for each of these jobs that is queued: its pool, and how many of the tenant's are ahead. Nothing names another.
local tenant = ARGV[1]
local holders = {}
for _, id in ipairs(call('ZRANGE', LEASES, 0, -1)) do
  local holder, slot, slots = unpack(call('HMGET', job_key(id), 'tenant', 'slot', 'slots'))
  for each in string.gmatch(slots or slot, '%S+') do holders[each] = holder end
end

local pools = {}
for _, pool in ipairs({'cpu', 'cuda'}) do
  if call('EXISTS', line_key(pool, tenant)) == 1 then
    local slots, free, own = call('ZRANGEBYSCORE', alive_key(pool), now, '+inf'), 0, 0
    for _, slot in ipairs(slots) do
      if not holders[slot] then free = free + 1 elseif holders[slot] == tenant then own = own + 1 end
    end
    pools[#pools + 1] = {pool, #slots, free, own}
  end
end

local places = {}
for i = 2, #ARGV do
  local pool = call('HGET', job_key(ARGV[i]), 'pool')
  local ahead = pool and call('ZRANK', line_key(pool, tenant), ARGV[i])
  if ahead then places[#places + 1] = {ARGV[i], pool, ahead} end
end
return {pools, places}
