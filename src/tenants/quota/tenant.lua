-- Takes one gateway's report on one tenant, then judges that gateway's waiting requests.
-- docs/redis.md gives the layout of the hash. The arithmetic is that of scheduler/src/quota.rs.

local key, own_field = KEYS[1], 'gateway:' .. ARGV[1]
local call, confirmed_call, lease = tonumber(ARGV[2]), tonumber(ARGV[3]), tonumber(ARGV[4])
local rate, burst, max_in_flight = tonumber(ARGV[5]), tonumber(ARGV[6]), tonumber(ARGV[7])
local owed, own_slots = tonumber(ARGV[8]), tonumber(ARGV[9])
local FIRST_REQUEST = 10

-- A record outlasts its lease by this long, so that a gateway that was cut off finds it again.
local MEMORY = 3600e6
local TEN_YEARS = 3.2e14

local time = redis.call('TIME')
local now = time[1] * 1e6 + time[2]

local function exact(number)
    return string.format('%.17g', number)
end

local stored, forgotten = {}, {}
local other_slots, already_charged = 0, 0
local fields = redis.call('HGETALL', key)
for index = 1, #fields, 2 do
    local field, value = fields[index], fields[index + 1]
    if string.sub(field, 1, 8) == 'gateway:' then
        local last_call, charged, slots, lease_end = string.match(value, '(%S+) (%S+) (%S+) (%S+)')
        if field == own_field then
            if tonumber(last_call) > call then
                return redis.error_reply('STALE a later call has overtaken this one')
            elseif tonumber(last_call) > confirmed_call then
                -- The gateway never saw that call's reply, so this report replaces it.
                already_charged = tonumber(charged)
            end
        elseif tonumber(lease_end) > now then
            other_slots = other_slots + slots
        elseif lease_end + MEMORY < now then
            forgotten[#forgotten + 1] = field
        end
    else
        stored[field] = tonumber(value)
    end
end

local function capped(tokens, limit)
    return limit == math.huge and limit or math.min(tokens, limit)
end

local tokens = math.huge
if stored.tokens then
    -- A new primary's clock may be behind the old one's.
    tokens = capped(stored.tokens + math.max(now - stored.refilled, 0) * stored.rate / 1e6, stored.burst)
end
tokens = capped(capped(tokens, burst) + (already_charged - owed), burst)

local verdicts = {}
for index = FIRST_REQUEST, #ARGV, 2 do
    local cost, sequences = tonumber(ARGV[index]), tonumber(ARGV[index + 1])
    local fits = (cost == 0 or cost <= tokens) and other_slots + own_slots + sequences <= max_in_flight
    if fits then
        tokens, owed, own_slots = tokens - cost, owed + cost, own_slots + sequences
    end
    verdicts[#verdicts + 1] = { fits and 1 or 0, exact(tokens), other_slots + own_slots }
end

local record = table.concat({ exact(call), exact(owed), exact(own_slots), exact(now + lease) }, ' ')
redis.call('HSET', key, own_field, record,
    'tokens', exact(tokens), 'refilled', exact(now), 'rate', exact(rate), 'burst', exact(burst))
for _, field in ipairs(forgotten) do
    redis.call('HDEL', key, field)
end

-- A missing bucket reads as full, so the key stays until it is.
local until_full = tokens < burst and math.min((burst - tokens) / rate * 1e6, TEN_YEARS) or 0
redis.call('PEXPIRE', key, exact(math.ceil(math.max(until_full, lease + MEMORY) / 1e3)))

return { exact(tokens), verdicts }
