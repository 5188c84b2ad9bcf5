-- Applies one node's changes to one part, renews its lease there, and sweeps out a little of what
-- dead nodes left. layout.py describes the bytes. Returns LOST, SWEEPING or DONE.
local blocks, leases = KEYS[1], KEYS[2]
local incarnation, changes = ARGV[1], ARGV[4]
local sequence, keep_ms = tonumber(ARGV[2]), tonumber(ARGV[3])
local LOST, DONE, SWEEPING = -1, 0, 1
local FIELD, HOLDER, GPU, MOST = 16, 9, 1, 16

-- Writes are numbered. A gap means that the server was emptied, or went back to an older copy.
local last = tonumber(redis.call('HGET', blocks, incarnation) or 0)
if sequence > last + 1 or (last > 0 and not redis.call('ZSCORE', leases, incarnation)) then
  return LOST
elseif sequence <= last then
  sequence, changes = last, '' -- This is a repeat, which only renews the lease.
end

local time = redis.call('TIME')
local now = time[1] * 1000 + math.floor(time[2] / 1000)
redis.call('HSET', blocks, incarnation, sequence)
redis.call('ZADD', leases, now + keep_ms, incarnation)
for _, key in ipairs(KEYS) do
  if redis.call('PTTL', key) < keep_ms then redis.call('PEXPIRE', key, keep_ms) end
end

local alive = {[incarnation] = true}

-- Stores a block's entry without dead holders, and without the holder that `new` replaces.
-- If `held`, it adds `new` at the end.
local function rewrite(field, old, new, held)
  local flags, kept, alike = old:byte(1), {}, {}
  local on_gpu = new and new:byte(HOLDER) == GPU
  for at = 2, #old, HOLDER do
    local holder = old:sub(at, at + HOLDER - 1)
    local whose = holder:sub(1, 4)
    if alive[whose] == nil then alive[whose] = redis.call('ZSCORE', leases, whose) ~= false end
    local same_kind = new and (holder:byte(HOLDER) == GPU) == on_gpu
    local is_replaced = same_kind and whose == incarnation and (holder == new or not on_gpu)
    if alive[whose] and not is_replaced then
      kept[#kept + 1] = holder
      if same_kind then alike[#alike + 1] = #kept end
    end
  end
  if held then
    kept[#kept + 1] = new
    if #alike >= MOST then
      table.remove(kept, alike[1])
      flags = bit.bor(flags, on_gpu and 2 or 1)
    end
  end
  local value = string.char(flags) .. table.concat(kept)
  if #kept == 0 then
    redis.call('HDEL', blocks, field)
  elseif value ~= old then
    redis.call('HSET', blocks, field, value)
  end
end

for at = 1, #changes, FIELD + HOLDER + 1 do
  local field = changes:sub(at, at + FIELD - 1)
  local new = changes:sub(at + FIELD, at + FIELD + HOLDER - 1)
  local held = changes:byte(at + FIELD + HOLDER) == 1
  if not (held and redis.call('HSETNX', blocks, field, '\0' .. new) == 1) then
    local old = redis.call('HGET', blocks, field)
    if old then rewrite(field, old, new, held) end
  end
end

local state = redis.call('HMGET', blocks, 'passes', 'cursor', 'swept')
local passes, cursor, swept = tonumber(state[1] or 0), state[2] or '0', tonumber(state[3] or 0)
local dead = redis.call('ZRANGEBYSCORE', leases, '-inf', now, 'LIMIT', 0, 1000)
if #dead > 0 then
  redis.call('ZREM', leases, unpack(dead))
  redis.call('HDEL', blocks, unpack(dead))
  alive = {[incarnation] = true}
  passes = cursor == '0' and 1 or 2 -- A pass that has begun misses some of their entries.
elseif passes == 0 then
  return DONE
end

-- The sweep visits twice as many entries as were written, so that it keeps up. It visits 256 more
-- every 100 ms, which takes a steady share of the server's time.
local count = 2 * #changes / (FIELD + HOLDER + 1)
if math.abs(now - swept) >= 100 then count, swept = count + 256, now end
if count > 0 then
  local page = redis.call('HSCAN', blocks, cursor, 'COUNT', count)
  for at = 1, #page[2], 2 do
    if #page[2][at] == FIELD then rewrite(page[2][at], page[2][at + 1]) end
  end
  cursor = page[1]
  if cursor == '0' then passes = passes - 1 end
end
redis.call('HSET', blocks, 'passes', passes, 'cursor', cursor, 'swept', swept)
return passes > 0 and SWEEPING or DONE
