// The tokens that a block of `matmul.cu` takes, and the blocks that must fit a multiprocessor's registers. Four leave
// 64 registers for a thread, which is too few for a decoder that holds more than seven words of a span.
constexpr unsigned TOKENS = 1, RESIDENT_BLOCKS = sizeof(Packed) <= 28 ? 4 : 2;
