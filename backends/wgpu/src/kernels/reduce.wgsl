// A sum over a group, in a fixed order and with no assumption about subgroups.

var<workgroup> of_threads: array<f32, THREADS>;
var<workgroup> of_eights: array<f32, 8>;

fn group_sum(value: f32, thread: u32) -> f32 {
    of_threads[thread] = value;
    workgroupBarrier();
    if thread < 8u {
        var eight = value;
        for (var other = thread + 8u; other < THREADS; other += 8u) {
            eight += of_threads[other];
        }
        of_eights[thread] = eight;
    }
    workgroupBarrier();
    var whole = of_eights[0];
    for (var other = 1u; other < 8u; other++) {
        whole += of_eights[other];
    }
    return whole;
}
