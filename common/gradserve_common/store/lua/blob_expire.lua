-- Make some blobs as old as if they had only `grace` seconds left, unless a job that has not ended names them.
local tenant, keep, grace = unpack(ARGV, 1, 3)
local MAX_JOBS_READ = 200  -- with more, Redis would be busy for long, and the blobs just keep their time

local named = {}
for _, status in ipairs({'queued', 'running'}) do
  local ids = call('ZRANGE', index_key(tenant, 'status:' .. status), 0, MAX_JOBS_READ)
  if #ids > MAX_JOBS_READ then return end
  for _, id in ipairs(ids) do note_blobs(id, named) end
end
for i = 4, #ARGV do
  if not named[ARGV[i]] then call('ZADD', uses_key(tenant), 'XX', 'LT', now - keep + grace, ARGV[i]) end
end
