-- One gateway's exchange with the state store. The store runs a script atomically, which gives the one
-- guarantee that sharing needs: a lease grows only while all leases on its backend fit in the budget.
--
-- The keys and their contents are version 1 of the stored format, which gateways of other releases read too.

local leases = KEYS[1]    -- hash: gateway -> JSON {backend: leased tokens}
local uses = KEYS[2]      -- hash: gateway -> JSON of what it runs and waits for on each backend
local deadlines = KEYS[3] -- sorted set: gateway, scored by when its leases expire, in the store's milliseconds
local log = KEYS[4]       -- stream: each entry maps one gateway to a JSON list of its events

local me = ARGV[1]
local asks = cjson.decode(ARGV[2]) -- {backend: [tokens it must keep, tokens it would like, the budget]}
local my_uses = ARGV[3]
local my_events = ARGV[4]
local cursor = ARGV[5]             -- the id of the last log entry that this gateway has seen
local lease_ttl_ms = tonumber(ARGV[6])

local MAX_LOG_ENTRIES = 512
local IDLE_KEY_TTL_SECONDS = 3600
local MAX_EVENT_BYTES = 4 * 2 ^ 20
local LOG_ENTRIES_PER_READ = 16

-- Renew this gateway's deadline, and forget the gateways whose deadline has passed.
local time = redis.call('TIME')
local now = time[1] * 1000 + math.floor(time[2] / 1000)
local is_new = redis.call('ZADD', deadlines, now + lease_ttl_ms, me) == 1
for _, expired in ipairs(redis.call('ZRANGEBYSCORE', deadlines, '-inf', now)) do
  redis.call('HDEL', leases, expired)
  redis.call('HDEL', uses, expired)
  redis.call('ZREM', deadlines, expired)
end

-- Add up the siblings' leases on each backend.
local leased_by_siblings = {}
local all_leases = redis.call('HGETALL', leases)
for i = 1, #all_leases, 2 do
  local gateway, its_leases = all_leases[i], all_leases[i + 1]
  if gateway ~= me then
    -- A lease must expire even if the store evicted its deadline, or the store's clock was set back.
    redis.call('ZADD', deadlines, 'LT', now + lease_ttl_ms, gateway)
    for backend, tokens in pairs(cjson.decode(its_leases)) do
      leased_by_siblings[backend] = (leased_by_siblings[backend] or 0) + tokens
    end
  end
end

-- Grant what was asked for, as far as it is free. What the gateway must keep is granted in any case.
local grants = {}
for backend, ask in pairs(asks) do
  local must_keep, would_like, budget = ask[1], ask[2], ask[3]
  local free = budget - (leased_by_siblings[backend] or 0)
  grants[#grants + 1] = string.format('"%s":%.0f', backend, math.max(must_keep, math.min(would_like, free)))
end
local grants_json = '{' .. table.concat(grants, ',') .. '}'
redis.call('HSET', leases, me, grants_json)
redis.call('HSET', uses, me, my_uses)

-- Uses and events contain 64-bit hashes, which Lua's doubles would round. So they are never decoded here,
-- and the reply is put together as text.
local sibling_uses = {}
local all_uses = redis.call('HGETALL', uses)
for i = 1, #all_uses, 2 do
  if all_uses[i] ~= me then
    sibling_uses[#sibling_uses + 1] = '"' .. all_uses[i] .. '":' .. all_uses[i + 1]
  end
end

-- Log ids are times. A store that replaces another may have an earlier clock, and so ids below the cursor.
if is_new and #redis.call('XRANGE', log, cursor, '+', 'COUNT', 1) == 0 then
  cursor = '0-0'
end

-- Read the unseen events from the newest back, up to a limit in bytes. Reading a whole log of long prompts
-- would block the store for seconds.
local events, event_bytes = {}, 0
local after, before = '(' .. cursor, '+'
repeat
  local page = redis.call('XREVRANGE', log, before, after, 'COUNT', LOG_ENTRIES_PER_READ)
  for _, entry in ipairs(page) do
    local id, gateway, its_events = entry[1], entry[2][1], entry[2][2]
    if #events == 0 then
      cursor = id
    end
    if event_bytes < MAX_EVENT_BYTES then
      local event_json = '["' .. gateway .. '",' .. its_events .. ']'
      table.insert(events, 1, event_json)
      event_bytes = event_bytes + #event_json
      before = '(' .. id
    end
  end
until #page < LOG_ENTRIES_PER_READ or event_bytes >= MAX_EVENT_BYTES

if my_events ~= '[]' then
  cursor = redis.call('XADD', log, 'MAXLEN', MAX_LOG_ENTRIES, '*', me, my_events)
end
for _, key in ipairs(KEYS) do
  redis.call('EXPIRE', key, IDLE_KEY_TTL_SECONDS)
end

local reply = string.format('{"time":%.0f,"is_new":%s,"grants":%s', now, tostring(is_new), grants_json)
  .. ',"others":{' .. table.concat(sibling_uses, ',') .. '}'
  .. ',"events":[' .. table.concat(events, ',') .. ']}'
return {cursor, reply}
