-- One gateway's exchange with the store. A lease grows only while all of them add up to no more than the budget.
local leases, uses, deadlines, log = KEYS[1], KEYS[2], KEYS[3], KEYS[4]
local me, asks, my_uses, events, cursor = ARGV[1], cjson.decode(ARGV[2]), ARGV[3], ARGV[4], ARGV[5]
local LEASE_MS, LOG_LENGTH, KEY_SECONDS = 3000, 512, 3600
local NEWS_BYTES, PAGE = 4 * 2 ^ 20, 16

local time = redis.call('TIME')
local now = time[1] * 1000 + math.floor(time[2] / 1000)
local is_new = redis.call('ZADD', deadlines, now + LEASE_MS, me) == 1
for _, dead in ipairs(redis.call('ZRANGEBYSCORE', deadlines, '-inf', now)) do
  redis.call('HDEL', leases, dead)
  redis.call('HDEL', uses, dead)
  redis.call('ZREM', deadlines, dead)
end

local taken, held = {}, redis.call('HGETALL', leases)
for i = 1, #held, 2 do
  if held[i] ~= me then
    -- A lease must expire even if its deadline was evicted, or the clock has been set back.
    redis.call('ZADD', deadlines, 'LT', now + LEASE_MS, held[i])
    for backend, tokens in pairs(cjson.decode(held[i + 1])) do
      taken[backend] = (taken[backend] or 0) + tokens
    end
  end
end
local grants = {}
for backend, ask in pairs(asks) do
  local keep, wish, budget = ask[1], ask[2], ask[3]
  local tokens = math.max(keep, math.min(wish, budget - (taken[backend] or 0)))
  grants[#grants + 1] = string.format('"%s":%.0f', backend, tokens)
end
grants = '{' .. table.concat(grants, ',') .. '}'
redis.call('HSET', leases, me, grants)
redis.call('HSET', uses, me, my_uses)

-- Hashes have 64 bits, which Lua's numbers do not, so all that holds them is passed on as text.
local others, all = {}, redis.call('HGETALL', uses)
for i = 1, #all, 2 do
  if all[i] ~= me then
    others[#others + 1] = '"' .. all[i] .. '":' .. all[i + 1]
  end
end
-- A store that replaces another may have an earlier clock, and so lower ids.
if is_new and #redis.call('XRANGE', log, cursor, '+', 'COUNT', 1) == 0 then
  cursor = '0-0'
end
-- Newest first, and only so much: a whole log of long prompts would hold up the store for seconds.
local news, bytes, after, before = {}, 0, '(' .. cursor, '+'
repeat
  local page = redis.call('XREVRANGE', log, before, after, 'COUNT', PAGE)
  for _, entry in ipairs(page) do
    if #news == 0 then
      cursor = entry[1]
    end
    if bytes < NEWS_BYTES then
      table.insert(news, 1, '["' .. entry[2][1] .. '",' .. entry[2][2] .. ']')
      bytes, before = bytes + #news[1], '(' .. entry[1]
    end
  end
until #page < PAGE or bytes >= NEWS_BYTES
if events ~= '[]' then
  cursor = redis.call('XADD', log, 'MAXLEN', LOG_LENGTH, '*', me, events)
end
for _, key in ipairs(KEYS) do
  redis.call('EXPIRE', key, KEY_SECONDS)
end

local answer = string.format('{"time":%.0f,"is_new":%s,"grants":%s,"others":{', now, tostring(is_new), grants)
return {cursor, answer .. table.concat(others, ',') .. '},"events":[' .. table.concat(news, ',') .. ']}'}
