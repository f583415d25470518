-- End an attempt as `succeeded`, `failed` or `retry`. Answers the job's status and its wait, if this attempt decided it.
local id, attempt, ending, progress, outcome, code, peak_bytes = unpack(ARGV)
local function answer(job) return {job.status, string.format('%.6f', job.started_at - job.created_at)} end

local job = held(id, attempt)
if not job then
  -- The answer to an earlier call may have been lost.
  job = load(id)
  if job and job.attempts == attempt and job.status == ending then return answer(job) end
  return
end
-- Any sync of the log may take this change to the disk, so the result must be there first.
if ending == 'succeeded' and ARGV[#ARGV] == 'unsynced' and call('HEXISTS', job.key, 'confirmed') == 1 then
  return {'unsynced', 0}
end
job.code = code
observe(job.tenant, 'run', kind_of(job), now - job.started_at)
if peak_bytes ~= '' then observe(job.tenant, 'peak', kind_of(job), tonumber(peak_bytes)) end
if ending == 'retry' then
  retry_or_fail(job, outcome)
else
  move(job, ending, 'outcome', outcome, 'progress', progress, 'ended_at', now)
end
return answer(job)
