-- Note a blob whose storing began `age` seconds ago.
local tenant, digest, size, age, quota, retention = unpack(ARGV)
local objection = objection_to(tenant, {[digest] = size}, age, quota)
if objection then return objection end
use_blob(tenant, digest, size, held_if(retention))
return {'added', 0}
