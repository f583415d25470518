-- Note that a job must outlast a power cut. Answers its blobs, then its result and those that it names.
local tenant, id = unpack(ARGV)
if call('HGET', job_key(id), 'tenant') ~= tenant then return end
call('HSETNX', job_key(id), 'confirmed', 1)
local results = {}
local function note_result(of)
  local status, attempts = unpack(call('HMGET', job_key(of), 'status', 'attempts'))
  if status == 'succeeded' then results[#results + 1] = {of, tonumber(attempts)} end
end
note_result(id)
for input in inputs_of(id) do note_result(input) end
return {call('HGET', job_key(id), 'blobs'), results}
