// The score of a key that is not seen. It is finite, as fast-math need not respect an infinity.
const MASKED: f32 = -3e38;
