// Follows the source of one of our own kernels, and runs one of its threads.

// `KernelArguments` of the CUDA backend.
struct Arguments {
    Parameters parameters;
    Planes planes;
    float *y, *a, *b;
};

LAYERDIFF_EXPORT void layerdiff_run(const Arguments* const* addresses) {
    const Arguments& all = **addresses;
    run(all.parameters, all.planes, all.y, all.a, all.b);
}
