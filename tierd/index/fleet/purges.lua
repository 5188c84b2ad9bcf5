-- Raises generations, then returns the scope, generation and time of each that rose after `since`.
local generations, log = KEYS[1], KEYS[2]
local since, page, most = ARGV[1], ARGV[2], tonumber(ARGV[3])

for at = 4, #ARGV, 3 do
  local scope, number, is_purge = ARGV[at], tonumber(ARGV[at + 1]), ARGV[at + 2] == '1'
  local old = tonumber(redis.call('HGET', generations, scope) or 0)
  if is_purge or number > old then
    -- A new purge must raise it even if its node's clock is behind.
    redis.call('HSET', generations, scope, string.format('%d', math.max(number, old + 1)))
    -- The score is a time and not a counter, so that a reader's place survives the log's loss.
    local time, newest = redis.call('TIME'), redis.call('ZRANGE', log, -1, -1, 'WITHSCORES')
    local now = math.max(time[1] * 1000000 + time[2], (newest[2] or 0) + 1)
    redis.call('ZADD', log, string.format('%d', now), scope)
    if redis.call('ZCARD', log) > most then
      redis.call('HDEL', generations, redis.call('ZPOPMIN', log)[1])
    end
  end
end

local news, risen = {}, redis.call('ZRANGEBYSCORE', log, '(' .. since, '+inf', 'WITHSCORES', 'LIMIT', 0, page)
for at = 1, #risen, 2 do
  local number = tonumber(redis.call('HGET', generations, risen[at]) or 0)
  news[#news + 1] = {risen[at], number, tonumber(risen[at + 1])}
end
return news
