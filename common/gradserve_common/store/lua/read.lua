-- One job of a tenant.
local tenant, id = unpack(ARGV)
if call('HGET', job_key(id), 'tenant') == tenant then return view(id) end
