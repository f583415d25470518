-- Claim a blob's file for deletion, unless the blob is known.
local tenant, digest = unpack(ARGV)
if call('HEXISTS', sizes_key(tenant), digest) == 1 then return 0 end
claim_blob(tenant, digest)
return 1
