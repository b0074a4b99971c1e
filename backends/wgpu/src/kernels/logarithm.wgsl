// Logarithms that are accurate where WGSL's is not: near 1.

// log((1 + t) / (1 - t)), for |t| up to 1/3.
fn log_of_ratio(t: f32) -> f32 {
    var series = 0.0;
    for (var odd = 15; odd > 0; odd -= 2) {
        series = fma(series, t * t, 1.0 / f32(odd));
    }
    return 2.0 * t * series;
}

fn logarithm(x: f32) -> f32 {
    if x > 0.5 && x < 2.0 {
        return log_of_ratio((x - 1.0) / (x + 1.0));
    }
    return log(x);
}

fn log_one_plus(x: f32) -> f32 {
    if x > -0.5 && x <= 1.0 {
        return log_of_ratio(x / (2.0 + x));
    }
    return log(1.0 + x);
}
