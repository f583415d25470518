-- End the lingering of any of these slots, whose devices a job is waiting for.
for at = 2, #ARGV do
  if call('ZREM', idle_key(ARGV[1]), ARGV[at]) == 1 then ring(ARGV[at]) end
end
