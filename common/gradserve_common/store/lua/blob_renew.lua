-- A blob's size, if the tenant has it. Asking counts as a use.
local tenant, digest = unpack(ARGV)
local size = call('HGET', sizes_key(tenant), digest)
if size then use_blob(tenant, digest, size) end
return size
