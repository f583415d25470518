-- End an attempt as `succeeded`, `failed` or `retry`. Answers the job's status, if this attempt decided it.
local id, attempt, ending, progress, outcome = unpack(ARGV)
local job = held(id, attempt)
if not job then
  -- The answer to an earlier call may have been lost.
  job = load(id)
  if job and job.attempts == attempt and job.status == ending then return ending end
  return
end
if ending == 'retry' then
  retry_or_fail(job, outcome)
else
  move(job, ending, 'outcome', outcome, 'progress', progress, 'ended_at', now)
end
return job.status
