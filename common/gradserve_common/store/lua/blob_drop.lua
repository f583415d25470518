-- Forget a blob whose file is gone or cut short, so that it is uploaded again.
drop_blob(unpack(ARGV))
