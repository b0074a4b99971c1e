// A block stores one KV head's tile of 32 keys and their values in 16 bits, as the `Tile` of `tensor_attention.cu`, so
// that each lane there finds its factors in one load. A head has `depth` values in a key and `group` in a value. It is
// padded with zeros to `bits` values, and so are the rows outside the `count` positions from `first` on.

KERNEL(keys, values) {
    const unsigned kv_head = blockIdx.x, tile = p.first / 32 + blockIdx.y, steps = p.bits / 16;
    const unsigned lane = threadIdx.x % 32, eighth = lane / 4, quarter = lane % 4;
    const auto read = [&](const float* cache, Place place, unsigned width, unsigned key, unsigned column) {
        // Before the first position, this wraps around.
        const unsigned row = tile * 32 + key - p.first;
        return row < p.count && column < width ? cache[place.at(row, kv_head * width + column)] : 0.0f;
    };
    const auto pair = [&](float low, float high) { return __uint_as_float(rounded_pair(p, low, high)); };
    Quad* packed = reinterpret_cast<Quad*>(y + p.y.at(blockIdx.y, kv_head * 32 * p.bits));
    for (unsigned i = threadIdx.x / 32; i < 2 * steps; i += THREADS / 32) {
        Quad of_keys, of_values;
#pragma unroll
        for (unsigned word = 0; word < 4; word++) {
            unsigned key = i % 2 * 16 + word / 2 * 8 + eighth, column = i / 2 * 16 + 4 * quarter + word % 2 * 2;
            of_keys.at[word] = pair(read(keys, p.a, p.depth, key, column), read(keys, p.a, p.depth, key, column + 1));
            key = i / steps * 16 + word % 2 * 8 + 2 * quarter;
            column = i % steps * 16 + eighth / 2 * 4 + word / 2 * 2 + eighth % 2;
            of_values.at[word] = pair(read(values, p.b, p.group, key, column), read(values, p.b, p.group, key + 1, column));
        }
        packed[i * 32 + lane] = of_keys;
        packed[(2 * steps + i) * 32 + lane] = of_values;
    }
}
