-- Claim a blob for deletion, unless a job that has not ended names it.
local tenant, digest = unpack(ARGV)
if call('HEXISTS', sizes_key(tenant), digest) == 0 then return {'not_found', ''} end
for _, status in ipairs({'running', 'queued'}) do
  for _, id in ipairs(call('ZRANGE', index_key(tenant, 'status:' .. status), 0, -1)) do
    if string.find(call('HGET', job_key(id), 'blobs'), digest, 1, true) then return {'in_use', id} end
  end
end
drop_blob(tenant, digest)
claim_blob(tenant, digest)
return {'claimed', ''}
