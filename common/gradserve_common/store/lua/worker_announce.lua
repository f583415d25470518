-- Say that a slot is alive for `seconds` more; 0 withdraws it.
local pool, slot, seconds, description = unpack(ARGV)
for _, other in ipairs({'cpu', 'cuda', 'broken'}) do call('ZREM', alive_key(other), slot) end
call('ZREM', STARTING, slot)
excuse_silence()
call('HSET', WORKERS, slot, description)
call('ZADD', alive_key(pool), now + seconds - 0.001, slot)
for _, lapsed in ipairs(call('ZRANGEBYSCORE', alive_key(pool), '-inf', now)) do
  call('ZREM', alive_key(pool), lapsed)
  call('HDEL', WORKERS, lapsed)
end
