-- Claim an ended job for deletion, so that no new job can name its result. Answers a job that needs it, if that
-- cannot be, and else its shares.
local tenant, id = unpack(ARGV)
if call('HGET', job_key(id), 'tenant') ~= tenant then return {false, ''} end
local reader = reader_of(id)
if reader then return {reader, ''} end
call('HSET', job_key(id), 'forgetting', 1)
return {false, call('HGET', job_key(id), 'all_shares') or ''}
