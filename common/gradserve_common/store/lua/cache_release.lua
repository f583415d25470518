-- Let go of the files that are held for jobs still to come: one of those has been refused.
local key = cache_key(ARGV[1])
for _, digest in ipairs(call('ZRANGEBYSCORE', key, '(' .. now, '+inf')) do call('ZADD', key, now, digest) end
