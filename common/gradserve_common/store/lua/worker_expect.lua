-- Say that a slot is starting, for `seconds` more.
local slot, seconds = unpack(ARGV)
call('ZREMRANGEBYSCORE', STARTING, '-inf', now)
call('ZADD', STARTING, now + seconds, slot)
