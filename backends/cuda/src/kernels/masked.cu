// The score of a key that is not seen. It is finite, so that the difference of two is a number.
constexpr float MASKED = -3e38f;
