-- Remove every trace of an ended job.
local tenant, id = unpack(ARGV)
local job = load(id)
if not job or job.tenant ~= tenant then return end
if job.status == 'queued' or job.status == 'running' then return end

local head, once = unpack(call('HMGET', job.key, 'head', 'once'))
local described = cjson.decode(head)
for _, name in ipairs({'all', 'kind:' .. described.kind, 'status:' .. job.status}) do
  call('ZREM', index_key(tenant, name), id)
end
for _, tag in ipairs(described.tags) do call('ZREM', index_key(tenant, 'tag:' .. tag), id) end
drop_result(job)
drop_state(job)
call('ZREM', ENDED, id)
call('DEL', job.key, readers_key(id), once_key(tenant, once))
