"""The backend on Redis: one script per call, over lexicographically sorted sets.

Scores and Lua numbers are doubles, so timestamps are always 16-byte strings here.
"""

from collections.abc import Iterable, Sequence

from ninelives.engines.connections.redis import Argument, Redis
from ninelives.engines.mvcc import wire
from ninelives.engines.mvcc.backend import Change, Probe, Row
from ninelives.engines.mvcc.codec import encode_ts

# The 1 in `mvcc1:` is the storage format version.
_PRELUDE = """
local call, base = redis.call, KEYS[1] .. 'mvcc1:'
local CLOCK = base .. 'clock'
local HISTORY = base .. 'history:'    -- .. key: a sorted set of timestamps
local VALUES = base .. 'values'       -- a hash of timestamp .. key, with no field for a tombstone
local INTENTS = base .. 'intents'     -- a hash of key
local VERSIONED, LOCKED = base .. 'versioned', base .. 'locked'    -- sorted sets of keys
local function clock() return call('GET', CLOCK) or string.rep('\\0', 16) end
local function descending(key, from, limit)
  return call('ZREVRANGEBYLEX', HISTORY .. key, from, '-', 'LIMIT', '0', limit)
end
"""
_LOAD = (
    _PRELUDE
    + """
local reply = {clock()}
for i = 1, #ARGV, 2 do
  local key = ARGV[i]
  local ts = descending(key, '[' .. ARGV[i + 1], '1')[1] or false
  reply[#reply + 1] = {ts, ts and call('HGET', VALUES, ts .. key), call('HGET', INTENTS, key)}
end
return reply
"""
)
_TIMESTAMPS = (
    _PRELUDE
    + """
local reply, left = {}, tonumber(ARGV[1])
for i = 2, #ARGV, 2 do
  reply[i / 2] = descending(ARGV[i], '[' .. ARGV[i + 1], left)
  left = left - #reply[i / 2]
  if left == 0 then break end
end
return reply
"""
)
_KEYS = (
    _PRELUDE
    + """
local function range(set)
  return call('ZRANGEBYLEX', set, '[' .. ARGV[1], '(' .. ARGV[2], 'LIMIT', '0', ARGV[3])
end
return {range(VERSIONED), ARGV[4] == '1' and range(LOCKED) or {}}
"""
)
# Redis never rolls a script back, so every condition is checked before the first write.
_APPLY = (
    _PRELUDE
    + """
local at = 0
local function take() at = at + 1 return ARGV[at] end
-- Lua's own < follows the server's locale.
local function below(a, b)
  for i = 1, 16 do
    if a:byte(i) ~= b:byte(i) then return a:byte(i) < b:byte(i) end
  end
end
local function successor(ts)
  for i = 16, 1, -1 do
    local byte = ts:byte(i)
    if byte < 255 then return ts:sub(1, i - 1) .. string.char(byte + 1) .. ('\\0'):rep(16 - i) end
  end
  error('the clock has run out of timestamps')
end

local now, expected_clock, floor, tick = clock(), take(), take(), take()
if expected_clock ~= '' and expected_clock ~= now then return false end
for _ = 1, take() do
  local key, ts, intent = take(), take(), take()
  if (descending(key, '+', '1')[1] or '') ~= ts then return false end
  if (call('HGET', INTENTS, key) or '') ~= intent then return false end
end
if below(now, floor) then now = floor end
if tick == '1' then now = successor(now) end

call('SET', CLOCK, now)
for _ = 1, take() do
  local key, ts = take(), take()
  call('ZREM', HISTORY .. key, ts)
  call('HDEL', VALUES, ts .. key)
  if call('EXISTS', HISTORY .. key) == 0 then call('ZREM', VERSIONED, key) end
end
for _ = 1, take() do
  local key, ts, value, live = take(), take(), take(), take()
  if ts == '' then ts = now end
  call('ZADD', HISTORY .. key, '0', ts)
  call('ZADD', VERSIONED, '0', key)
  if live == '1' then
    call('HSET', VALUES, ts .. key, value)
  else
    call('HDEL', VALUES, ts .. key)
  end
end
for _ = 1, take() do
  local key, intent = take(), take()
  if intent == '' then
    call('HDEL', INTENTS, key)
    call('ZREM', LOCKED, key)
  else
    call('HSET', INTENTS, key, intent)
    call('ZADD', LOCKED, '0', key)
  end
end
return now
"""
)


class RedisBackend:
    def __init__(self, url: str, namespace: str) -> None:
        self._connection = Redis(url, namespace)

    def load(self, probes: Sequence[Probe]) -> tuple[int, list[Row]]:
        clock, *results = self._connection.execute(_LOAD, _encode_probes(probes))
        rows = [wire.decode_row(key, *row) for (key, _), row in zip(probes, results, strict=True)]
        return int.from_bytes(clock), rows

    def timestamps(self, probes: Sequence[Probe], limit: int) -> list[Probe]:
        results = self._connection.execute(_TIMESTAMPS, [limit, *_encode_probes(probes)])
        pairs = zip(probes, results, strict=False)
        return [(key, int.from_bytes(ts)) for (key, _), history in pairs for ts in history]

    def keys(self, start: bytes, end: bytes, limit: int, with_intents: bool) -> list[bytes]:
        versioned, locked = self._connection.execute(_KEYS, [start, end, limit, int(with_intents)])
        return sorted({*versioned, *locked})[:limit]

    def apply(self, change: Change) -> int | None:
        arguments: list[Argument] = [
            wire.encode_expected_clock(change) or b"",
            wire.encode_clock_floor(change),
            int(bool(change.writes)),
        ]
        expected, removals, versions, intents = wire.encode_record_lists(change)
        # None is sent as an empty argument, so a flag distinguishes a tombstone from an empty
        # value.
        versions = [(*version, b"0" if version[2] is None else b"1") for version in versions]
        for records in (expected, removals, versions, intents):
            arguments.append(len(records))
            arguments += [field or b"" for record in records for field in record]
        clock = self._connection.execute(_APPLY, arguments)
        return None if clock is None else int.from_bytes(clock)

    def close(self) -> None:
        self._connection.close()


def _encode_probes(probes: Iterable[Probe]) -> list[bytes]:
    return [field for key, ts in probes for field in (key, encode_ts(ts))]
