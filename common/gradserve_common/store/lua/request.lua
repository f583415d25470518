-- A job's request or the digest of its blob, and the description of one that is a blob. A share has its parent's.
local tenant, id = unpack(ARGV)
local job = load(id)
if job and job.tenant == tenant then return call('HMGET', job_key(job.parent or id), 'request', 'description') end
