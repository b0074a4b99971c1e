// What the kernels derive from any decoder.

fn spans_in_row() -> u32 {
    return chunks_in_row() / SPAN;
}

// Which chunk of its row is chunk `i` of a span.
fn chunk_at(span: u32, i: u32) -> u32 {
    const PAIRS = GAP / 2u;
    return select(span / PAIRS * 2u * GAP + span % PAIRS * 2u + i / 2u * GAP + i % 2u, span, SPAN == 1u);
}
