-- End an attempt as `succeeded`, `failed` or `retry`. Answers the job's status and its wait, if this attempt decided it.
-- If its result does not fit, it answers `over_quota`, the quota and the bytes that it would add, and changes nothing.
local id, attempt, ending, progress, outcome, code, peak_bytes, result_bytes, brief, result_state, keeps_state =
  unpack(ARGV)
local function answer(job) return {job.status, string.format('%.6f', job.started_at - job.created_at)} end

local job = held(id, attempt)
if not job then
  -- The answer to an earlier call may have been lost.
  job = load(id)
  if job and job.attempts == attempt and job.status == ending then return answer(job) end
  return
end
-- Any sync of the log may take this change to the disk, so the result must be there first.
if ending == 'succeeded' and result_state == 'unsynced' and call('HEXISTS', job_key(job.parent or id), 'confirmed') == 1 then
  return {'unsynced', 0}
end
if ending == 'succeeded' and result_bytes ~= '0' then
  local quota, added = call('HGET', job.key, 'quota'), tonumber(result_bytes)
  for share in string.gmatch(job.shares or '', '%x+') do  -- their results go as this one comes
    added = added - (call('HGET', job_key(share), 'result_bytes') or 0)
  end
  if quota and stored_bytes(job.tenant) + added > tonumber(quota) then return {'over_quota', quota, added} end
  add_bytes(RESULT_BYTES, job.tenant, result_bytes)
  call('HSET', job.key, 'result_bytes', result_bytes)
end
job.code, job.keeps_state = code, keeps_state == '1'
observe(job.tenant, 'run', kind_of(job), now - job.started_at)
if peak_bytes ~= '' then observe(job.tenant, 'peak', kind_of(job), tonumber(peak_bytes)) end
if ending == 'retry' then
  retry_or_fail(job, outcome)
else
  if brief ~= '' then call('HSET', job.key, 'brief', brief) end
  move(job, ending, 'outcome', outcome, 'progress', progress, 'ended_at', now)
end
return answer(job)
