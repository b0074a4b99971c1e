// Follows a kernel's source, and runs one of its threads.

// `Arguments` of the CUDA backend.
struct Arguments {
    Parameters parameters;
    Planes planes;
    float *y, *a, *b;
};

extern "C" void run_thread(const Thread* thread, const Arguments* arguments) {
    current = thread;
    run(arguments->parameters, arguments->planes, arguments->y, arguments->a, arguments->b);
}
