-- Stands before every script: the names of our keys, and the steps that several scripts share.
-- Times are seconds on Redis's clock, the only one that every machine shares.

local call = redis.call
local clock = call('TIME')
local now = clock[1] .. '.' .. string.format('%06d', clock[2])

local MAX_ATTEMPTS, MAX_SPARED = 3, 1000
local SILENCE_SECONDS, GRACE_SECONDS = 5, 3
local MAX_UNLOGGED = 100000
local SWEEP_SECONDS = 600  -- longer than deleting a file, or storing one, takes
local HOLD_SECONDS = 3600  -- for a job's first file, until its last has arrived
local OTHER_POOL = {cpu = 'cuda', cuda = 'cpu'}

local LEASES = 'gs:leases'    -- running job -> when its lease lapses
local ENDED = 'gs:ended'      -- ended job -> when, or when its result was last used
local SWEPT = 'gs:swept'      -- tenant and digest -> when its file was deleted, or the latest that it will be
local BLOB_BYTES = 'gs:blob-bytes'  -- tenant -> the size of its blobs. Even at 0: sweeps find tenants here.
local RESULT_BYTES = 'gs:result-bytes'  -- tenant -> the size of its results and saved states
local CACHE_BYTES = 'gs:cache-bytes'    -- tenant -> the size of those of both that are in its cache
local WORKERS = 'gs:workers'  -- slot -> its description
local HEARD = 'gs:alive:heard'  -- while jobs run, when a service or a worker was last heard from
local STARTING = 'gs:starting'  -- slot that is not yet announced, or `gradserve serve` -> when it lapses
local DROPPED = 'gs:dropped'  -- files that nothing needs any more, until a service has deleted them
local API_KEYS = 'gs:keys'     -- a key's id -> its tenant and its hash
local UNLOGGED = 'gs:metrics:unlogged'  -- changes that no worker made, until a service logs them
local COUNTED = 'gs:metrics:tenants'    -- those that have counters
local CHANGES = 'gs:changes'  -- the channel that names each job as it changes, with its view once it has ended

local function job_key(id) return 'gs:job:' .. id end
local function once_key(tenant, key) return 'gs:once:' .. tenant .. ':' .. key end     -- an idempotency key's job
local function index_key(tenant, name) return 'gs:index:' .. tenant .. ':' .. name end -- job -> its number
local function folded_key(tenant, name) return 'gs:folded:' .. tenant .. ':' .. name end -- see `join_index`
local function parts_name(whole, name) return 'parts:' .. whole .. ':' .. name end     -- of a sweep or a spread
local function line_key(pool, tenant) return 'gs:line:' .. pool .. ':' .. tenant end   -- queued job -> its number
local function turns_key(pool) return 'gs:turns:' .. pool end                          -- waiting tenant -> its seconds
local function seconds_key(pool) return 'gs:seconds:' .. pool end                      -- see `charge`
local function movable_key(pool) return 'gs:movable:' .. pool end                      -- queued `auto` jobs
local function alive_key(pool) return 'gs:alive:' .. pool end                          -- slot -> when it lapses
local function idle_key(pool) return 'gs:idle:' .. pool end                            -- lingering slot -> until when
local function bell_key(slot) return 'gs:bell:' .. slot end                            -- wakes a lingering slot
local function sizes_key(tenant) return 'gs:blob-sizes:' .. tenant end                 -- digest -> bytes
local function uses_key(tenant) return 'gs:blob-uses:' .. tenant end                   -- digest -> last use
local function cache_key(tenant) return 'gs:cache:' .. tenant end                      -- digest or job -> last use
local function borrowers_key(tenant) return 'gs:borrowers:' .. tenant end              -- unended jobs that use it
local function readers_key(id) return 'gs:readers:' .. id end                          -- unended jobs that name it
local function metrics_key(tenant) return 'gs:metrics:of:' .. tenant end               -- series -> its value
local function session_key(id) return 'gs:session:' .. id end                          -- a browser's record
local function sessions_key(key_id) return 'gs:sessions:' .. key_id end                -- an API key's, newest first

local function has_workers(pool)
  return call('ZCOUNT', alive_key(pool), now, '+inf') > 0
end

-- The most devices that one live worker has in the pool.
local function widest(pool)
  local most = 0
  for _, slot in ipairs(call('ZRANGEBYSCORE', alive_key(pool), now, '+inf')) do
    most = math.max(most, cjson.decode(call('HGET', WORKERS, slot)).devices or 1)
  end
  return most
end

local function add_bytes(counter, tenant, bytes)
  local change = string.format('%d', bytes)  -- Lua would write a large one with an exponent, and 0 with a sign
  if call('HINCRBY', counter, tenant, change) == 0 then call('HDEL', counter, tenant) end
end

local function bytes_of(counter, tenant) return tonumber(call('HGET', counter, tenant) or 0) end
local function stored_bytes(tenant) return bytes_of(BLOB_BYTES, tenant) + bytes_of(RESULT_BYTES, tenant) end

local function enter_cache(tenant, name, size, time)
  if call('ZADD', cache_key(tenant), time, name) == 1 then add_bytes(CACHE_BYTES, tenant, size) end
end

local function leave_cache(tenant, name, size)
  if call('ZREM', cache_key(tenant), name) == 1 then add_bytes(CACHE_BYTES, tenant, -size) end
end

-- With `cached_at`, its sender can send it again, so a new blob joins the cache. Any other use keeps it for good.
local function use_blob(tenant, digest, size, cached_at)
  local is_new = call('HSETNX', sizes_key(tenant), digest, size) == 1
  if is_new then call('HINCRBY', BLOB_BYTES, tenant, size) end
  call('ZADD', uses_key(tenant), now, digest)
  if is_new and cached_at then
    enter_cache(tenant, digest, size, cached_at)
  elseif cached_at then
    call('ZADD', cache_key(tenant), 'XX', cached_at, digest)
  elseif not is_new then
    leave_cache(tenant, digest, size)
  end
end

-- Nothing with a time that is still to come is evicted.
local function held_if(retention) return retention == 'cache' and now + HOLD_SECONDS or nil end

local function drop_blob(tenant, digest)
  local size = call('HGET', sizes_key(tenant), digest)
  if size and size ~= '0' then call('HINCRBY', BLOB_BYTES, tenant, '-' .. size) end
  if size then leave_cache(tenant, digest, size) end
  call('HDEL', sizes_key(tenant), digest)
  call('ZREM', uses_key(tenant), digest)
  if call('EXISTS', sizes_key(tenant)) == 0 then call('HDEL', BLOB_BYTES, tenant) end
end

-- A job from before results were counted has no `result_bytes`.
local function drop_result(job)
  local size = call('HGET', job.key, 'result_bytes')
  if not size then return end
  leave_cache(job.tenant, job.id, size)
  add_bytes(RESULT_BYTES, job.tenant, -size)
  call('HDEL', job.key, 'result_bytes')
end

local function drop_file(job, folder, name) call('SADD', DROPPED, cjson.encode({job.tenant, folder, name})) end

local function evict_result(job)
  drop_result(job)
  call('HSET', job.key, 'head', string.sub(job.head, 1, -2) .. ', "result_evicted": true}')
end

local function drop_state(job)
  local state, size = unpack(call('HMGET', job.key, 'state', 'state_bytes'))
  if not state then return end
  add_bytes(RESULT_BYTES, job.tenant, -size)
  call('HDEL', job.key, 'state', 'state_bytes')
  drop_file(job, 'states', cjson.decode(state).name)
end

-- An attempt that has got further does not count towards the most.
local function spare_attempt(job)
  if call('HGET', job.key, 'last_spared') == job.attempts then return end
  call('HSET', job.key, 'last_spared', job.attempts)
  call('HINCRBY', job.key, 'spared', 1)
end

local function note_blobs(id, named)
  for digest in string.gmatch(call('HGET', job_key(id), 'blobs'), 'sha256:%x+') do named[digest] = true end
end

-- The jobs whose results a job names. A job that names none has no such field.
local function inputs_of(id) return string.gmatch(call('HGET', job_key(id), 'inputs') or '', '%x+') end

-- A queued or running job that names this job's result, if there is one.
local function reader_of(id)
  while true do
    local reader = call('SRANDMEMBER', readers_key(id))
    local status = reader and call('HGET', job_key(reader), 'status')
    if not reader or status == 'queued' or status == 'running' then return reader end
    call('SREM', readers_key(id), reader)  -- an earlier release has ended it
  end
end

-- It is kept as long as if its job had just ended. In the cache, it becomes the newest.
local function renew_result(tenant, id)
  call('ZADD', ENDED, 'XX', now, id)
  call('ZADD', cache_key(tenant), 'XX', now, id)
end

-- What Redis holds and what it may, once that is too little to finish the jobs that it has. Rewriting its log can take
-- as much memory again as it holds. A hosted Redis may refuse INFO, and then says for itself when it is full.
local function redis_shortage()
  local facts = redis.pcall('INFO', 'memory')
  if type(facts) ~= 'string' then return end
  local function fact(name) return tonumber(string.match(facts, '\n' .. name .. ':(%d+)') or 0) end
  local bound = fact('maxmemory') > 0 and 0.8 * fact('maxmemory') or 0.5 * fact('total_system_memory')
  if bound > 0 and fact('used_memory') > bound then return {fact('used_memory'), math.floor(bound)} end
end

local function claim_blob(tenant, digest)
  call('ZADD', SWEPT, now + SWEEP_SECONDS, tenant .. ' ' .. digest)
end

-- Why files that were stored over the last `age` seconds cannot become blobs, if they cannot, and the figures.
local function objection_to(tenant, sizes, age, quota)
  local added, swept = 0, false
  for digest, size in pairs(sizes) do
    if call('HEXISTS', sizes_key(tenant), digest) == 0 then
      added = added + size
      swept = swept or tonumber(call('ZSCORE', SWEPT, tenant .. ' ' .. digest) or 0) >= now - age
    end
  end
  local shortage = redis_shortage()
  if shortage then return {'redis_full', shortage} end
  if added > 0 and added + stored_bytes(tenant) > tonumber(quota) then return {'over_quota', added} end
  if swept then return {'swept', 0} end
end

local function load(id)
  local f = call('HMGET', job_key(id),
    'tenant', 'number', 'status', 'attempts', 'device', 'pool', 'created_at', 'started_at', 'head',
    'devices', 'parent', 'awaits', 'shares', 'resumes', 'sweep')
  if not f[1] then return nil end
  return {
    id = id, key = job_key(id), tenant = f[1], number = f[2], status = f[3], attempts = f[4], device = f[5], pool = f[6],
    created_at = f[7], started_at = f[8], head = f[9], devices = tonumber(f[10] or 1), parent = f[11],
    awaits = f[12], shares = f[13], resumes = f[14], sweep = f[15],
  }
end

-- The job, if `attempt` is the one that may still change it. This is the fence.
local function held(id, attempt)
  local job = load(id)
  if job and job.status == 'running' and job.attempts == attempt and not job.awaits then return job end
end

-- Turns go by the seconds of a pool's slots that each tenant has used (start-time fair queueing: Goyal et al., 1996).
-- The pool's clock is what the tenant that was served last had used by then. No tenant's count is behind it, so that
-- being idle earns no credit.
local function pool_clock(pool)
  local clock = call('HGET', seconds_key(pool), ':clock')
  if clock then return tonumber(clock) end
  for _, tenant in ipairs(call('ZRANGE', turns_key(pool), 0, -1)) do  -- from when turns counted jobs
    call('ZADD', turns_key(pool), 0, tenant)
  end
  call('HSET', seconds_key(pool), ':clock', 0)
  return 0
end

local function seconds_used(job, change)
  return math.max(pool_clock(job.pool), (call('HGET', seconds_key(job.pool), job.tenant) or 0) + change)
end

-- Count `seconds` for a running attempt, in place of those that were counted for it so far.
local function charge(job, seconds)
  local used = seconds_used(job, job.devices * (seconds - (call('HGET', job.key, 'charged') or 0)))
  call('HSET', job.key, 'charged', seconds)
  call('HSET', seconds_key(job.pool), job.tenant, used)
  call('ZADD', turns_key(job.pool), 'XX', used, job.tenant)
end

-- A long job is not held against its tenant for ever: each second away from the line takes one off.
local function join_turns(job)
  local seconds, away_since = seconds_key(job.pool), job.tenant .. ':away'
  local used = seconds_used(job, math.min(0, (call('HGET', seconds, away_since) or now) - now))
  call('HSET', seconds, job.tenant, used, away_since, now)
  call('ZADD', turns_key(job.pool), used, job.tenant)
end

local function join_line(job)
  local is_first = call('EXISTS', line_key(job.pool, job.tenant)) == 0
  call('ZADD', line_key(job.pool, job.tenant), job.number, job.id)
  if is_first then join_turns(job) end
  if job.device == 'auto' then call('SADD', movable_key(job.pool), job.id) end
end

local function leave_line(job)
  local line = line_key(job.pool, job.tenant)
  call('ZREM', line, job.id)
  call('SREM', movable_key(job.pool), job.id)
  if call('EXISTS', line) == 0 then call('ZREM', turns_key(job.pool), job.tenant) end
end

-- 1 if a slot could take this queued job, or may be about to. Else the fault of one that has its device; or
-- 0; or minus the devices that it needs, if no worker has so many.
local function prospect(id, pool)
  if has_workers(pool) then
    local devices = tonumber(call('HGET', job_key(id), 'devices') or 1)
    return (devices == 1 or devices <= widest(pool)) and 1 or -devices
  end
  if call('ZCOUNT', STARTING, now, '+inf') > 0 then return 1 end
  local is_movable = call('SISMEMBER', movable_key(pool), id) == 1
  if is_movable and has_workers(OTHER_POOL[pool]) then return 1 end
  for _, slot in ipairs(call('ZRANGEBYSCORE', alive_key('broken'), now, '+inf')) do
    local described = cjson.decode(call('HGET', WORKERS, slot))
    if is_movable or described.device:sub(1, #pool) == pool then return described.fault end
  end
  return 0
end

-- What a record is built from, and whether a worker could take the job.
local function view(id, briefly)
  local outcome = briefly and call('HEXISTS', job_key(id), 'brief') == 1 and 'brief' or 'outcome'
  local fields = call('HMGET', job_key(id),
    'version', 'head', 'status', 'attempts', 'created_at', 'started_at', 'ended_at', 'progress', outcome, 'pool')
  fields[11] = fields[3] ~= 'queued' and 1 or prospect(id, fields[10])
  return fields
end

-- `...` are the counter's name and its labels.
local function tally(tenant, ...)
  if call('HINCRBY', metrics_key(tenant), table.concat({...}, ' '), 1) == 1 then call('SADD', COUNTED, tenant) end
end

-- A histogram's bounds are 1, 2.5 and 5 times the powers of ten. A value counts under the first that holds it.
local function observe(tenant, name, label, value)
  value = math.max(value, 0)
  local decade, bound = 10 ^ math.floor(math.log10(math.max(value, 0.001))), nil
  for _, step in ipairs({10, 5, 2.5, 1}) do
    if step == 10 or value <= step * decade then bound = step * decade end
  end
  tally(tenant, name, label, 'le', string.format('%g', bound))
  call('HINCRBYFLOAT', metrics_key(tenant), name .. ' ' .. label .. ' sum', string.format('%.6f', value))
end

local function kind_of(job) return cjson.decode(job.head).kind end

-- `job.code` is the error that causes the change, if one does.
local function count_move(job, status)
  if not job.status then
    tally(job.tenant, 'accepted')
  elseif status == 'running' then
    if job.attempts == '0' then observe(job.tenant, 'wait', job.pool, now - job.created_at) end
  elseif status == 'queued' then
    if not job.awaits then tally(job.tenant, 'retried', kind_of(job), job.code or '') end
  else
    tally(job.tenant, 'ended', kind_of(job), status, job.code or '')
  end
end

-- One tenant, or with '' all that have had a job or have a blob.
local function tenants_shown(tenant)
  if tenant ~= '' then return {tenant} end
  local tenants = call('SMEMBERS', COUNTED)
  for _, other in ipairs(call('HKEYS', BLOB_BYTES)) do
    if call('SISMEMBER', COUNTED, other) == 0 then tenants[#tenants + 1] = other end
  end
  table.sort(tenants)
  return tenants
end

local function release_slot(job)
  call('ZREM', LEASES, job.id)
  charge(job, now - job.started_at)
  call('HDEL', job.key, 'charged', 'slots')
  call('HSET', seconds_key(job.pool), job.tenant .. ':last', now - job.started_at, job.tenant .. ':away', now)
end

-- A sweep or a spread is one entry in a list. So each index has a subset, of the jobs that are folded into another's
-- entry: every share, and every job of a sweep but its oldest. Any other job costs nothing here.
local function fold_sweep(job, name)
  local oldest = call('ZRANGE', index_key(job.tenant, parts_name(job.sweep, name)), 0, 1, 'WITHSCORES')
  if oldest[1] then call('ZREM', folded_key(job.tenant, name), oldest[1]) end
  if oldest[3] then call('ZADD', folded_key(job.tenant, name), oldest[4], oldest[3]) end
end

local function join_index(job, name)
  call('ZADD', index_key(job.tenant, name), job.number, job.id)
  local whole = job.parent or job.sweep
  if not whole then return end
  call('ZADD', index_key(job.tenant, parts_name(whole, name)), job.number, job.id)
  call('ZADD', folded_key(job.tenant, name), job.number, job.id)
  if job.sweep then fold_sweep(job, name) end
end

local function leave_index(job, name)
  call('ZREM', index_key(job.tenant, name), job.id)
  local whole = job.parent or job.sweep
  if not whole then return end
  call('ZREM', index_key(job.tenant, parts_name(whole, name)), job.id)
  call('ZREM', folded_key(job.tenant, name), job.id)
  if job.sweep then fold_sweep(job, name) end
end

-- The indexes that a job is in for its whole life.
local function lasting_indexes(head)
  local described = cjson.decode(head)
  local names = {'all', 'kind:' .. described.kind}
  for _, tag in ipairs(described.tags) do names[#names + 1] = 'tag:' .. tag end
  return names
end

local after_end  -- defined below, since it moves other jobs

-- Every change of status goes through here. `...` are other fields to set.
local function move(job, status, ...)
  count_move(job, status)
  if job.status == 'queued' then leave_line(job) end
  if job.awaits then call('HDEL', job.key, 'awaits') elseif job.status == 'running' then release_slot(job) end
  if job.status then leave_index(job, 'status:' .. job.status) end
  job.status = status
  call('HSET', job.key, 'status', status, ...)
  join_index(job, 'status:' .. status)
  if status == 'queued' then join_line(job) end
  local ended = status ~= 'queued' and status ~= 'running'
  if ended then
    call('ZADD', ENDED, now, job.id)
    call('SREM', borrowers_key(job.tenant), job.id)
    for input in inputs_of(job.id) do
      call('SREM', readers_key(input), job.id)
      renew_result(job.tenant, input)
    end
  end
  call('PUBLISH', CHANGES, ended and job.id .. ' ' .. cjson.encode(view(job.id)) or job.id)
  if ended then after_end(job) end
end

-- Queue a new job. `...` are its other fields.
local function accept(job, head, ...)
  -- A cursor shows this number, so it must not count other tenants' jobs. The clock keeps it rising past a deletion.
  local newest = call('ZREVRANGE', index_key(job.tenant, 'all'), 0, 0, 'WITHSCORES')[2] or 0
  job.number = math.max(newest + 1, math.floor(now * 1000))
  move(job, 'queued', 'tenant', job.tenant, 'number', job.number, 'head', head, 'device', job.device, 'pool', job.pool,
    'attempts', 0, 'created_at', now, ...)
  for _, name in ipairs(lasting_indexes(head)) do join_index(job, name) end
end

-- A spread is `running`, with no slot and no lease, while it `awaits` so many of its shares.
local function await_shares(job, left)
  local count = select(2, string.gsub(call('HGET', job.key, 'shares'), '%x+', ''))
  call('HSET', job.key, 'awaits', left, 'progress', cjson.encode({done = count - left, total = count, unit = 'shares'}))
  call('PUBLISH', CHANGES, job.id)
end

-- Cancel those of its last pass that have not ended, and drop the results of the others.
local function release_shares(job)
  for id in string.gmatch(job.shares or '', '%x+') do
    local share = load(id)
    call('SREM', readers_key(id), job.id)
    if share and (share.status == 'queued' or share.status == 'running') then
      move(share, 'canceled', 'ended_at', now)
    elseif share and call('HEXISTS', share.key, 'result_bytes') == 1 then
      evict_result(share)
      drop_file(share, 'results', id .. '.' .. share.attempts)
    end
  end
end

local function tell_parent(share)
  local parent = load(share.parent)
  if not parent or not parent.awaits then return end
  if share.status == 'canceled' then return move(parent, 'canceled', 'ended_at', now) end
  if share.status == 'failed' then
    parent.code = share.code
    return move(parent, 'failed', 'outcome', call('HGET', share.key, 'outcome'), 'ended_at', now)
  end
  await_shares(parent, parent.awaits - 1)
  if parent.awaits == '1' then move(parent, 'queued') end
end

-- With `job.keeps_state`, a later job may go on from it.
function after_end(job)
  if not job.keeps_state then drop_state(job) end
  local has_gone_further = job.status == 'succeeded' or call('HEXISTS', job.key, 'state') == 1
  if job.resumes and has_gone_further and not reader_of(job.resumes) then
    local earlier = load(job.resumes)
    if earlier then drop_state(earlier) end
  end
  release_shares(job)
  if job.parent then tell_parent(job) end
end

local function ring(slot)
  call('RPUSH', bell_key(slot), 1)
  call('EXPIRE', bell_key(slot), 5)
end

-- Wake the slot that began to linger last. Answers whether there was one.
local function ring_bell(pool)
  call('ZREMRANGEBYSCORE', idle_key(pool), '-inf', now)
  local slot = call('ZPOPMAX', idle_key(pool))[1]
  if slot then ring(slot) end
  return slot ~= nil
end

local function leave_for_log(event, job)
  local slot = job.attempts ~= '0' and call('HGET', job.key, 'slot') or nil
  call('RPUSH', UNLOGGED, cjson.encode({
    event = event, job_id = job.id, tenant = job.tenant, attempt = tonumber(job.attempts), slot = slot,
    status = job.status,
  }))
  call('LTRIM', UNLOGGED, -MAX_UNLOGGED, -1)
end

local function retry_or_fail(job, outcome)
  if job.attempts - math.min(call('HGET', job.key, 'spared') or 0, MAX_SPARED) < MAX_ATTEMPTS then
    call('HDEL', job.key, 'progress', 'started_at')
    move(job, 'queued')
  else
    move(job, 'failed', 'outcome', outcome, 'ended_at', now)
  end
end

-- Services and workers call this every few seconds. A long silence means that Redis was away, or its whole machine
-- suspended, so that no worker could renew its lease. Each gets a moment to do that.
local function excuse_silence()
  if call('EXISTS', LEASES) == 0 then return call('DEL', HEARD) end
  if now - (call('GET', HEARD) or now) > SILENCE_SECONDS then
    local until_then = now + GRACE_SECONDS
    for _, id in ipairs(call('ZRANGEBYSCORE', LEASES, '-inf', until_then)) do call('ZADD', LEASES, until_then, id) end
  end
  call('SET', HEARD, now)
end

local function take_back_lapsed(outcome)
  excuse_silence()
  for _, id in ipairs(call('ZRANGEBYSCORE', LEASES, '-inf', now)) do
    local job = load(id)
    job.code = 'worker_lost'
    retry_or_fail(job, outcome)
    leave_for_log('lease lost', job)
  end
end

