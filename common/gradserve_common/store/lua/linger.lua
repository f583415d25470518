-- Let a slot keep its ticket for the next job to arrive, unless jobs are waiting: those have tickets of their own.
local pool, slot, seconds = unpack(ARGV)
if call('EXISTS', turns_key(pool)) == 1 then return 0 end
call('ZADD', idle_key(pool), now + seconds, slot)
call('PEXPIRE', idle_key(pool), math.ceil(seconds * 1000))
return bell_key(slot)
