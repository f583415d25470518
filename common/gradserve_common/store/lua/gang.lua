-- Note the slots that a running job has, if it has several.
local id, attempt, slots = unpack(ARGV)
local job = held(id, attempt)
if not job then return end
call('HSET', job.key, 'slots', slots)
