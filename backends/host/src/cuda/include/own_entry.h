// Follows the source of one of our own kernels, and runs one of its threads.

// `KernelArguments` of the CUDA backend.
struct Arguments {
    Parameters parameters;
    Planes planes;
    float *y, *a, *b, *c, *d, *e, *f, *z;
#ifdef KERNEL_WITH_MORE
    More more;
#endif
};

LAYERDIFF_EXPORT void layerdiff_run(const Arguments* const* addresses) {
    const Arguments& all = **addresses;
#ifdef KERNEL_WITH_MORE
    run(all.parameters, all.planes, all.y, all.a, all.b, all.more, all.z, all.c, all.d, all.e, all.f);
#else
    run(all.parameters, all.planes, all.y, all.a, all.b);
#endif
}
