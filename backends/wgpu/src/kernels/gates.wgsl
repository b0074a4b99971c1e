// The exponent is never positive, so nothing overflows.
fn sigmoid(x: f32) -> f32 {
    let small = exp(-min(abs(x), 200.0));
    return select(small, 1.0, x >= 0.0) / (1.0 + small);
}

// log(1 + s) is 2 atanh(s / (2 + s)), whose series is accurate where WGSL's log is not: near 1.
fn softplus(x: f32) -> f32 {
    let small = exp(-min(abs(x), 200.0));
    let t = small / (2.0 + small);
    var series = 0.0;
    for (var odd = 15; odd > 0; odd -= 2) {
        series = fma(series, t * t, 1.0 / f32(odd));
    }
    return max(x, 0.0) + 2.0 * t * series;
}
