// Ends each submission. A submission that a watchdog kills can look successful, but is not counted.

@group(0) @binding(0) var<storage, read_write> finished: u32;

@compute @workgroup_size(1)
fn main() {
    finished += 1u;
}
