// The 4-bit and 8-bit floats that several formats share.

fn e2m1(codes: vec4<u32>) -> vec4<f32> {
    // Nibble n is twice the value of code n.
    let magnitudes = 0.5 * vec4<f32>((vec4(0xC8643210u) >> (codes % 8u * 4u)) & vec4(15u));
    return select(magnitudes, -magnitudes, codes >= vec4(8u));
}

// Sets bits, as fast-math may assume that no arithmetic gives NaN.
fn nan_where(values: vec4<f32>, is_nan: vec4<bool>) -> vec4<f32> {
    return bitcast<vec4<f32>>(bitcast<vec4<u32>>(values) | select(vec4(0u), vec4(0x7FC00000u), is_nan));
}

fn is_e4m3_nan(codes: vec4<u32>) -> vec4<bool> {
    return (codes & vec4(0x7Fu)) == vec4(0x7Fu);
}

// It gives ±480 for the codes of NaN.
fn e4m3(codes: vec4<u32>) -> vec4<f32> {
    let exponents = (codes >> vec4(3u)) & vec4(15u);
    let significands = (codes & vec4(7u)) + 8u * min(exponents, vec4(1u));
    let magnitudes = 0x1p-10f * vec4<f32>(significands << max(exponents, vec4(1u)));
    return select(magnitudes, -magnitudes, codes >= vec4(128u));
}

// Multiplies by 2^(scale − 127) with integer ops, as the scale and the result may be f32 subnormals.
fn times_e8m0(values: vec4<f32>, scale: u32) -> vec4<f32> {
    let bits = bitcast<vec4<u32>>(values);
    let magnitudes = bits & vec4(~SIGN);
    let exponents = vec4<i32>(magnitudes >> vec4(23u)) + (i32(scale) - 127);
    let normal = select(magnitudes + ((scale - 127u) << 23u), vec4(INFINITY), exponents >= vec4(255));
    let subnormal = ((magnitudes & vec4(0x7FFFFFu)) | vec4(0x800000u)) >> vec4<u32>(1 - exponents);
    let scaled = select(select(normal, subnormal, exponents <= vec4(0)), vec4(0u), magnitudes == vec4(0u));
    return bitcast<vec4<f32>>((bits & vec4(SIGN)) | scaled);
}
