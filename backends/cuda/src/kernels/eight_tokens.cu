// The tokens that a block of `matmul.cu` takes, and the blocks that must fit a multiprocessor's registers.
constexpr unsigned TOKENS = 8, RESIDENT_BLOCKS = 1;
