// Four columns from `column` on. Those past the `width` of a head repeat its last.
fn columns_from(column: u32, width: u32) -> vec4<u32> {
    return min(column + vec4(0u, 1u, 2u, 3u), vec4(width - 1u));
}
