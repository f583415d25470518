-- Of the files that nothing needs any more, forget those that have been deleted, and answer some others.
for _, file in ipairs(ARGV) do call('SREM', DROPPED, file) end
return call('SRANDMEMBER', DROPPED, 100)
