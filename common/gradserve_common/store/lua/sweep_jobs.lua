-- Some of the jobs that ended more than `keep` seconds ago, each with its tenant.
local found = {}
for _, id in ipairs(call('ZRANGEBYSCORE', ENDED, '-inf', now - ARGV[1], 'LIMIT', 0, 500)) do
  found[#found + 1] = {load(id).tenant, id}
end
return found
