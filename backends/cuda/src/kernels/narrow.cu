// Stores inputs in the 16 bits that hold them, as `tensor_matmul.cu` reads them: the first chunk of every token, then
// the second, and so on. The last chunk is padded with zeros. A block takes 8 chunks of 8 tokens.

KERNEL(x, b) {
    const unsigned chunk = blockIdx.x * 8 + threadIdx.x / 8, token = blockIdx.y * 8 + threadIdx.x % 8;
    if (chunk >= chunks_in_row(p) || token >= p.tokens) return;
    const auto input = [&](unsigned k) { return chunk * CHUNK + k < p.depth ? x[p.a.at(token, chunk * CHUNK + k)] : 0.0f; };
    Words pairs;
#pragma unroll
    for (unsigned i = 0; i < 4; i++) pairs.word[i] = rounded_pair(p, input(2 * i), input(2 * i + 1));
    reinterpret_cast<Words*>(y + p.y.offset)[chunk * p.tokens + token] = pairs;
}
