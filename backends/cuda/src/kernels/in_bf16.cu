// The type of the activations that tensor cores multiply.
constexpr Precision ACTIVATIONS = BF16;
