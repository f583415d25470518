-- Up to `limit` jobs numbered below `before`, newest first, that are in every index named after the arguments.
local tenant, before, limit, briefly = unpack(ARGV, 1, 4)

local indexes = {}
for i = 5, #ARGV do indexes[#indexes + 1] = index_key(tenant, ARGV[i]) end
table.sort(indexes, function(a, b) return call('ZCARD', a) < call('ZCARD', b) end)

local found = {}
while true do
  local page = call('ZREVRANGEBYSCORE', indexes[1], '(' .. before, '-inf', 'WITHSCORES', 'LIMIT', 0, limit)
  if #page == 0 then return found end
  for i = 1, #page, 2 do
    local matches = true
    for j = 2, #indexes do matches = matches and call('ZSCORE', indexes[j], page[i]) end
    if matches then found[#found + 1] = {tonumber(page[i + 1]), view(page[i], briefly == '1')} end
    if #found == tonumber(limit) then return found end
  end
  before = page[#page]
end
