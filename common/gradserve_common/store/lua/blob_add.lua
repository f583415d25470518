-- Note a blob that has just been stored.
use_blob(unpack(ARGV))
