-- Claim an ended job for deletion, so that no new job can name its result. Else answers a job that needs it.
local tenant, id = unpack(ARGV)
if call('HGET', job_key(id), 'tenant') ~= tenant then return end
local reader = reader_of(id)
if reader then return reader end
call('HSET', job_key(id), 'forgetting', 1)
