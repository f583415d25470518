-- Note that a job must outlast a power cut. Answers what names its files.
local tenant, id = unpack(ARGV)
if call('HGET', job_key(id), 'tenant') ~= tenant then return end
call('HSETNX', job_key(id), 'confirmed', 1)
return call('HMGET', job_key(id), 'status', 'attempts', 'blobs')
