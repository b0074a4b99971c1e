// CUDA's vector types, with its alignments.
#pragma once

#define LAYERDIFF_MAKE_VECTORS(name, T)                                      \
    constexpr name##1 make_##name##1(T x) { return {x}; }                    \
    constexpr name##2 make_##name##2(T x, T y) { return {x, y}; }            \
    constexpr name##3 make_##name##3(T x, T y, T z) { return {x, y, z}; }    \
    constexpr name##4 make_##name##4(T x, T y, T z, T w) { return {x, y, z, w}; }
#define LAYERDIFF_VECTORS_BUT_3(name, T)                    \
    struct name##1 { T x; };                                \
    struct alignas(2 * sizeof(T)) name##2 { T x, y; };      \
    struct alignas(sizeof(T) < 4 ? 4 * sizeof(T) : 16) name##4 { T x, y, z, w; };
#define LAYERDIFF_VECTORS(name, T)      \
    LAYERDIFF_VECTORS_BUT_3(name, T)    \
    struct name##3 { T x, y, z; };      \
    LAYERDIFF_MAKE_VECTORS(name, T)

LAYERDIFF_VECTORS(char, signed char)
LAYERDIFF_VECTORS(uchar, unsigned char)
LAYERDIFF_VECTORS(short, short)
LAYERDIFF_VECTORS(ushort, unsigned short)
LAYERDIFF_VECTORS(int, int)
LAYERDIFF_VECTORS(long, long)
LAYERDIFF_VECTORS(ulong, unsigned long)
LAYERDIFF_VECTORS(longlong, long long)
LAYERDIFF_VECTORS(ulonglong, unsigned long long)
LAYERDIFF_VECTORS(float, float)
LAYERDIFF_VECTORS(double, double)
// `uint3` is the runtime's own type.
LAYERDIFF_VECTORS_BUT_3(uint, unsigned)
LAYERDIFF_MAKE_VECTORS(uint, unsigned)

struct dim3 {
    unsigned x, y, z;

    constexpr dim3(unsigned x = 1, unsigned y = 1, unsigned z = 1) : x(x), y(y), z(z) {}
    constexpr dim3(uint3 size) : x(size.x), y(size.y), z(size.z) {}
    constexpr operator uint3() const { return {x, y, z}; }
};

// Hints for the caches, which are plain loads and stores here.
#define LAYERDIFF_LOAD(name) \
    template <class T>       \
    inline T name(const T* address) { return *address; }
#define LAYERDIFF_STORE(name) \
    template <class T>        \
    inline void name(T* address, std::common_type_t<T> value) { *address = value; }
LAYERDIFF_LOAD(__ldg)
LAYERDIFF_LOAD(__ldca)
LAYERDIFF_LOAD(__ldcg)
LAYERDIFF_LOAD(__ldcs)
LAYERDIFF_LOAD(__ldcv)
LAYERDIFF_LOAD(__ldlu)
LAYERDIFF_STORE(__stcg)
LAYERDIFF_STORE(__stcs)
LAYERDIFF_STORE(__stwb)
LAYERDIFF_STORE(__stwt)
