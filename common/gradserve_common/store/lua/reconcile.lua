-- Queue the jobs of lost workers again, and move `auto` jobs to a GPU if one is alive, or else to the CPU.
-- Answers how many jobs wait in each pool.
take_back_lapsed(ARGV[1])

local function move_over(pool, ids)
  for _, id in ipairs(ids) do
    local job = call('SISMEMBER', movable_key(pool), id) == 1 and load(id)
    if job and (job.devices == 1 or job.devices <= widest(OTHER_POOL[pool])) then
      leave_line(job)
      job.pool = OTHER_POOL[pool]
      call('HSET', job.key, 'pool', job.pool)
      join_line(job)
    end
  end
end

for pool, other in pairs(OTHER_POOL) do
  if has_workers(other) and (other == 'cuda' or not has_workers(pool)) then
    -- A backlog goes over in several steps, and must not keep another tenant's next jobs behind.
    for _, tenant in ipairs(call('ZRANGE', turns_key(pool), 0, -1)) do
      move_over(pool, call('ZRANGE', line_key(pool, tenant), 0, 19))
    end
    move_over(pool, call('SRANDMEMBER', movable_key(pool), 1000))
  end
end

local waiting = {}
for pool in pairs(OTHER_POOL) do
  local count = 0
  for _, tenant in ipairs(call('ZRANGE', turns_key(pool), 0, -1)) do
    count = count + call('ZCARD', line_key(pool, tenant))
  end
  -- A slot that lingers would not hear of a job that has come back, or come over, until its time was up.
  for _ = 1, count do
    if not ring_bell(pool) then break end
  end
  waiting[#waiting + 1] = {pool, count}
end
return waiting
