-- Note, for a while, the stamp that a file had when it was hashed.
local file, receipt, seconds = unpack(ARGV)
call('SET', 'gs:receipt:' .. file, receipt, 'EX', seconds)
