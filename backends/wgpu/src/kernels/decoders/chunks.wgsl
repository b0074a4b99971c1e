// Makes spans of one chunk, for a decoder that has `decode`.

const SPAN = 1u;
const GAP = 2u;

alias Packed = Chunk;

fn load(row: u32, span: u32) -> Packed {
    return decode(row, span);
}

fn weights(packed: Packed, i: u32) -> Chunk {
    return packed;
}
