// What a kernel gets that has more than two inputs, or a second output. Binding 7 is its input c, and 8 its output z.
// Without a decoder, bindings 4 to 6 are its inputs d, e and f.

// In the order in which the host's `Parameters::more_words` writes them, after those of `p`.
struct More {
    @size(80) skipped: u32,
    z: vec2<u32>,
    c: vec2<u32>,
    d: vec2<u32>,
    e: vec2<u32>,
    f: vec2<u32>,
    // A token sees only the keys of its own run of this many positions.
    chunk: u32,
    // The positions whose keys one group takes.
    split: u32,
    // The position biases of a head.
    distances: u32,
    // The positions in a token's list of keys.
    chosen: u32,
    // Of attention's scores.
    scale: f32,
    // The limits of a scan's time step.
    least: f32,
    most: f32,
}

@group(0) @binding(9) var<uniform> more: More;
