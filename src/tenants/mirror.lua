-- Takes one gateway's entries, and gives it those that it has not seen. docs/redis.md gives the layout.

local entries, changes = KEYS[1], KEYS[2]
local process, call, lease, dead_process = ARGV[1], tonumber(ARGV[2]), tonumber(ARGV[3]), ARGV[4]
local known_epoch, new_epoch = ARGV[5], ARGV[6]
local seen, applied, page = tonumber(ARGV[7]), tonumber(ARGV[8]), tonumber(ARGV[9])
local FIRST_ENTRY = 10
local STAMP_DIGITS = 19
-- A gateway that has fallen silent may be dead or only cut off. It is remembered for this many milliseconds.
local DOUBT = 600000

-- The epoch is in both keys, so that the loss of either shows. A new one makes every gateway send all that it has.
local epoch = redis.call('HGET', entries, 'epoch')
if not epoch or not redis.call('ZSCORE', changes, 'epoch') then
    epoch = new_epoch
    redis.call('DEL', entries, changes)
    redis.call('HSET', entries, 'epoch', epoch)
    redis.call('ZADD', changes, 0, 'epoch')
end

local count = tonumber(redis.call('HGET', entries, 'count')) or 0
local is_readable, gateways = pcall(cjson.decode, redis.call('HGET', entries, 'gateways') or '{}')
if not is_readable then
    gateways = {}
end
if epoch == known_epoch and count < seen then
    epoch = new_epoch
    gateways = {}
    redis.call('HSET', entries, 'epoch', epoch)
end

-- If the caller's last call is not here, Redis may have lost anything that it was told or that it told.
local own = gateways[process]
local starts_over = epoch ~= known_epoch or not own or own.call ~= call - 1
if starts_over then
    seen, applied = 0, 0
end

for index = FIRST_ENTRY, #ARGV, 2 do
    local name, entry = ARGV[index], ARGV[index + 1]
    local old = redis.call('HGET', entries, name)
    if entry == '' then
        redis.call('HDEL', entries, name)
        redis.call('ZREM', changes, name)
    elseif not old or string.sub(old, 1, STAMP_DIGITS) < string.sub(entry, 1, STAMP_DIGITS) then
        count = redis.call('HINCRBY', entries, 'count', 1)
        redis.call('HSET', entries, name, entry)
        redis.call('ZADD', changes, count, name)
    end
end

local time = redis.call('TIME')
local now = time[1] * 1000 + math.floor(time[2] / 1000)
local others, silent = {}, 0
gateways[process] = { call = call, applied = applied, lease_end = now + lease }
for name, gateway in pairs(gateways) do
    local has_left = name == dead_process or (name == process and lease == 0)
    if has_left or gateway.lease_end + DOUBT <= now then
        gateways[name] = nil
    elseif gateway.lease_end <= now then
        silent = silent + 1
    elseif name ~= process then
        others[#others + 1] = { name, gateway.applied }
    end
end
redis.call('HSET', entries, 'gateways', cjson.encode(gateways))

local news = {}
local names = redis.call('ZRANGEBYSCORE', changes, '(' .. seen, '+inf', 'WITHSCORES', 'LIMIT', 0, page)
for index = 1, #names, 2 do
    news[#news + 1] = { names[index], redis.call('HGET', entries, names[index]) or '' }
end
seen = #news < page and count or tonumber(names[#names])
return { epoch, starts_over and 1 or 0, seen, news, others, silent }
