-- A page of a list: up to `limit` entries past `cursor`, that are in every index named after the arguments.
-- They are a tenant's, newest first, with a sweep or a spread as one. With `whole`, they are its parts, oldest first.
-- Parts are counted for each of `statuses`, in that order.
local tenant, whole, cursor, limit, statuses = unpack(ARGV, 1, 5)
local MOST_COUNTED = 1000  -- jobs, where several indexes must be compared
local DOWN = {range = 'ZREVRANGE', rank = 'ZREVRANK', start = '+inf'}
local UP = {range = 'ZRANGE', rank = 'ZRANK', start = '-inf'}
local onward, backward = whole == '' and DOWN or UP, whole == '' and UP or DOWN
limit = tonumber(limit)

local names = {}
for i = 6, #ARGV do names[#names + 1] = whole == '' and ARGV[i] or parts_name(whole, ARGV[i]) end
-- A sweep's jobs differ only in their status. That index is named first, so it decides which stands for the sweep.
local folded, is_by_status = folded_key(tenant, names[1]), names[1]:sub(1, 7) == 'status:'
table.sort(names, function(a, b) return call('ZCARD', index_key(tenant, a)) < call('ZCARD', index_key(tenant, b)) end)
local index = index_key(tenant, names[1])
if not is_by_status then folded = folded_key(tenant, names[1]) end
local can_leap = folded == folded_key(tenant, names[1])

-- How many of a set come no later than `number`.
local function up_to(key, number, way)
  if way == DOWN then return call('ZCOUNT', key, number, '+inf') end
  return call('ZCOUNT', key, '-inf', number)
end

-- How many jobs in a row are folded, from these ranks on. By bisection, so a long sweep costs little more than a short.
local function run_length(rank, folded_rank, way)
  local low, high = 1, call('ZCARD', folded) - folded_rank
  while low < high do
    local ahead = math.floor((low + high) / 2)
    local id = call(way.range, index, rank + ahead, rank + ahead)[1]
    local is_folded = id == call(way.range, folded, folded_rank + ahead, folded_rank + ahead)[1]
    if is_folded then low = ahead + 1 else high = ahead end
  end
  return low
end

-- Up to `most` entries from `rank` on, each an id and a number, in at most so many steps; and whether that was all.
local function walk(rank, way, most, steps)
  local found = {}
  for _ = 1, steps do
    local job = call(way.range, index, rank, rank, 'WITHSCORES')
    if not job[1] then return found, true end
    local folded_rank = call(way.rank, folded, job[1])
    local matches = not folded_rank
    for i = 2, #names do matches = matches and call('ZSCORE', index_key(tenant, names[i]), job[1]) end
    if matches then found[#found + 1] = job end
    if #found == most then break end
    rank = rank + (folded_rank and can_leap and run_length(rank, folded_rank, way) or 1)
  end
  return found, false
end

local function statuses_of(parts_of)
  local counts = {}
  for status in string.gmatch(statuses, '%S+') do
    counts[#counts + 1] = call('ZCARD', index_key(tenant, parts_name(parts_of, 'status:' .. status)))
  end
  return counts
end

local from = cursor == '' and onward.start or cursor
local passed = up_to(index, from, onward)
local page = walk(passed, onward, limit + 1, math.huge)
local next_cursor = page[limit + 1] and page[limit][2] or false
local earlier = walk(call('ZCARD', index) - passed, backward, limit + 1, math.huge)
local previous_cursor = earlier[limit + 1] and earlier[limit + 1][2] or (cursor ~= '' and '')

local total, before, is_exact
if #names == 1 then
  total, before, is_exact = call('ZCARD', index) - call('ZCARD', folded), passed - up_to(folded, from, onward), true
else
  local counted
  counted, is_exact = walk(0, onward, math.huge, MOST_COUNTED + 1)
  total, before = #counted, 0
  for _, job in ipairs(counted) do
    if call(onward.rank, index, job[1]) < passed then before = before + 1 end
  end
end

local entries = {}
for i = 1, math.min(#page, limit) do
  local id = page[i][1]
  local sweep, shares = unpack(call('HMGET', job_key(id), 'sweep', 'shares'))
  local parts_of = whole == '' and sweep or shares and id
  entries[i] = {view(id, true), parts_of and statuses_of(parts_of) or false, whole == '' and sweep and 1 or 0}
end
return {entries, previous_cursor, next_cursor, total, before, is_exact and 1 or 0, whole ~= '' and statuses_of(whole)}
