"""The Lua scripts of the lease registry and the fenced resource on Redis.

A pact is a hash, whose `place` field is its insertion index. A docket's index is a sorted set of
`due .. place .. key`, ordered lexicographically because scores are rounded above 2^53.
"""

from ninelives.engines.lease.statements import RegistryStatements, ResourceStatements

# The 1 in each name is the storage format version.
REGISTRY = RegistryStatements(
    schema=(),
    enqueue="""
        local due = '00000000000000000000'
        for _, new in ipairs(cjson.decode(ARGV[1])) do
            local key, docket, pact = unpack(new)
            local hash = KEYS[1] .. 'pact1:' .. key
            if redis.call('EXISTS', hash) == 0 then
                local place = string.format('%012x', redis.call('RPUSH', KEYS[1] .. 'pacts1', key))
                redis.call('HSET', hash, 'place', place, 'docket', docket, 'pact', pact,
                    'retainer', '', 'due', due, 'token', '0')
                redis.call('ZADD', KEYS[1] .. 'due1:' .. docket, '0', due .. place .. key)
            end
        end""",
    claim="""
        for _, docket in ipairs(cjson.decode(ARGV[1])) do
            local index = KEYS[1] .. 'due1:' .. docket
            local first = redis.call('ZRANGE', index, '0', '0')[1]
            if first and first:sub(1, 20) <= ARGV[2] then
                local key = first:sub(33)
                local hash, retainer = KEYS[1] .. 'pact1:' .. key, key .. ':' .. ARGV[4]
                local pact, token = unpack(redis.call('HMGET', hash, 'pact', 'token'))
                redis.call('HSET', hash, 'retainer', retainer, 'due', ARGV[3], 'token', token + 1)
                redis.call('ZREM', index, first)
                redis.call('ZADD', index, '0', ARGV[3] .. first:sub(21))
                return {{pact, retainer, token + 1}}
            end
        end
        return {}""",
    apply="""
        local hash = KEYS[1] .. 'pact1:' .. ARGV[1]
        local retainer, due, docket, place =
            unpack(redis.call('HMGET', hash, 'retainer', 'due', 'docket', 'place'))
        if retainer ~= ARGV[2] or due <= ARGV[3] then return {} end
        local index = KEYS[1] .. 'due1:' .. docket
        redis.call('HSET', hash, 'retainer', ARGV[4], 'due', ARGV[5])
        redis.call('ZREM', index, due .. place .. ARGV[1])
        if ARGV[5] ~= '' then redis.call('ZADD', index, '0', ARGV[5] .. place .. ARGV[1]) end
        return {1}""",
    dump="""
        local rows = {}
        for n, key in ipairs(redis.call('LRANGE', KEYS[1] .. 'pacts1', 0, -1)) do
            local hash = KEYS[1] .. 'pact1:' .. key
            rows[n] = redis.call('HMGET', hash, 'pact', 'retainer', 'due', 'token')
            rows[n][4] = tonumber(rows[n][4])
        end
        return rows""",
)

RESOURCE = ResourceStatements(
    schema=(),
    write="""
        local cells = KEYS[1] .. 'resource1'
        local cell, version = redis.call('HGET', cells, ARGV[1]), 1
        if cell then
            local token, _, before = cmsgpack.unpack(cell)
            if token > ARGV[2] then return {} end
            version = before + 1
        end
        redis.call('HSET', cells, ARGV[1], cmsgpack.pack(ARGV[2], ARGV[3], version))
        return {{version}}""",
    dump="""
        local rows, cells = {}, redis.call('HGETALL', KEYS[1] .. 'resource1')
        for n = 1, #cells, 2 do rows[#rows + 1] = {cells[n], cmsgpack.unpack(cells[n + 1])} end
        return rows""",
)
