-- A blob's size, if the tenant has it. Asking counts as a use.
local tenant, digest, retention = unpack(ARGV)
local size = call('HGET', sizes_key(tenant), digest)
if size then use_blob(tenant, digest, size, held_if(retention)) end
return size
