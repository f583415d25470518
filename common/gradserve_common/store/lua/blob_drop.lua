-- Forget a blob whose file is gone or cut short, so that it is uploaded again.
local tenant, digest = unpack(ARGV)
call('HDEL', sizes_key(tenant), digest)
call('ZREM', uses_key(tenant), digest)
