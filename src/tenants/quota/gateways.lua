-- Renews one gateway's lease in the set of live gateways, and counts them. A lease of 0 leaves it.

local key, gateway, lease = KEYS[1], ARGV[1], tonumber(ARGV[2])
local time = redis.call('TIME')
local now = time[1] * 1e6 + time[2]

redis.call('ZADD', key, string.format('%.17g', now + lease), gateway)
redis.call('ZREMRANGEBYSCORE', key, '-inf', string.format('%.17g', now))
redis.call('EXPIRE', key, 3600)
return redis.call('ZCARD', key)
