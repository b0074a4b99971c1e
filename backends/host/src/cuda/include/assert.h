// Stands in for <assert.h> and <cassert>, so that a failed assertion is reported with its line.
#undef assert
#ifdef NDEBUG
#define assert(...) void()
#else
#define assert(...) \
    ((__VA_ARGS__) ? void() : ::layerdiff::abort_at(__FILE__, __LINE__, "a failed assertion: ", #__VA_ARGS__))
#endif
