-- Remove every trace of an ended job.
local tenant, id = unpack(ARGV)
local job = load(id)
if not job or job.tenant ~= tenant then return end
if job.status == 'queued' or job.status == 'running' then return end

local once = call('HGET', job.key, 'once')
-- A worker of an earlier release, which knows no sweeps, leaves a part filed under the statuses that it had.
for _, status in ipairs({job.status, 'queued', 'running'}) do leave_index(job, 'status:' .. status) end
for _, name in ipairs(lasting_indexes(job.head)) do leave_index(job, name) end
drop_result(job)
drop_state(job)
call('ZREM', ENDED, id)
call('DEL', job.key, readers_key(id), once_key(tenant, once))
