-- The stamp that a file had when it was hashed, if that was lately.
return call('GET', 'gs:receipt:' .. ARGV[1])
