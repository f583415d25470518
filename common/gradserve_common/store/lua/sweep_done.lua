-- A claimed blob's file has been deleted.
call('ZADD', SWEPT, now, ARGV[1] .. ' ' .. ARGV[2])
