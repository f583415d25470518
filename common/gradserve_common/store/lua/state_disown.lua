-- Drop these files of an attempt that has ended, unless one has become its job's state after all.
local tenant, id = unpack(ARGV, 1, 2)
local state = call('HGET', job_key(id), 'state')
for _, name in ipairs({unpack(ARGV, 3)}) do
  if not state or cjson.decode(state).name ~= name then drop_file({tenant = tenant}, 'states', name) end
end
