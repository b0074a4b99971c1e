// The values that a head is padded to.
constexpr unsigned HEAD = 128;
