// Matrices of 8 by 8 that a SIMD group holds together, with two neighbours of a row in each lane, as on Apple's GPUs.

namespace metal {
namespace host {
constexpr uint row_of(uint lane) { return (lane >> 2 & 4) + (lane >> 1 & 3); }
constexpr uint column_of(uint lane) { return (lane >> 1 & 4) + (lane & 1) * 2; }

// `sum += a * b`. Products are added up in float whatever the types, and rounded once.
struct MatrixProduct {
    float a[2], b[2], sum[2];

    static void combine(MatrixProduct* const* slots, uint active) {
        // The elements of a lane that takes no part are undefined.
        float a[8][8], b[8][8];
        __builtin_memset(a, layerdiff::POISON, sizeof a), __builtin_memset(b, layerdiff::POISON, sizeof b);
        LAYERDIFF_EACH_LANE(lane, active) {
            __builtin_memcpy(&a[row_of(lane)][column_of(lane)], slots[lane]->a, sizeof(float[2]));
            __builtin_memcpy(&b[row_of(lane)][column_of(lane)], slots[lane]->b, sizeof(float[2]));
        }
        LAYERDIFF_EACH_LANE(lane, active)
            for (uint k = 0; k < 8; k++)
                for (uint i = 0; i < 2; i++) slots[lane]->sum[i] += a[row_of(lane)][k] * b[k][column_of(lane) + i];
    }
};

// Runs `access(i, offset)` for both elements of this lane. A GPU does that for all lanes at once, so it comes after what any
// lane did before, and before what any does next.
template <class Access>
void access_elements(ulong stride, ulong2 origin, bool is_transposed, Line line, Access access) {
    ballot(false, line);
    for (uint i = 0; i < 2; i++) {
        const ulong row = row_of(this_lane()), column = column_of(this_lane()) + i;
        access(i, (origin.y + (is_transposed ? column : row)) * stride + origin.x + (is_transposed ? row : column));
    }
    ballot(false, line);
}
}  // namespace host

template <class T, int Columns, int Rows = Columns>
struct simdgroup_matrix {
    static_assert(Columns == 8 && Rows == 8, "a SIMD-group matrix is 8 by 8");
    vec<T, 2> elements;

    simdgroup_matrix() = default;
    // A number is put on the diagonal.
    template <class U, enable_if_t<host::is_element<U>, int> = 0>
    simdgroup_matrix(U value) {
        const uint lane = host::this_lane();
        for (uint i = 0; i < 2; i++) elements[i] = host::row_of(lane) == host::column_of(lane) + i ? T(value) : T(0);
    }
    vec<T, 2>& thread_elements() { return elements; }
    const vec<T, 2>& thread_elements() const { return elements; }
};

template <class T> using simdgroup_8x8 = simdgroup_matrix<T, 8, 8>;
using simdgroup_half8x8 = simdgroup_8x8<half>;
using simdgroup_bfloat8x8 = simdgroup_8x8<bfloat>;
using simdgroup_float8x8 = simdgroup_8x8<float>;

template <class T, int Columns, int Rows = Columns, class U>
simdgroup_matrix<T, Columns, Rows> make_filled_simdgroup_matrix(U value) {
    simdgroup_matrix<T, Columns, Rows> filled;
    return filled.elements = T(value), filled;
}

template <class T>
void simdgroup_load(simdgroup_8x8<T>& matrix, const T* source, ulong stride = 8, ulong2 origin = 0, bool is_transposed = false, LAYERDIFF_LINE) {
    host::access_elements(stride, origin, is_transposed, line, [&](uint i, ulong at) { matrix.elements[i] = source[at]; });
}

template <class T>
void simdgroup_store(simdgroup_8x8<T> matrix, T* target, ulong stride = 8, ulong2 origin = 0, bool is_transposed = false, LAYERDIFF_LINE) {
    host::access_elements(stride, origin, is_transposed, line, [&](uint i, ulong at) { target[at] = matrix.elements[i]; });
}

template <class D, class A, class B, class C>
void simdgroup_multiply_accumulate(simdgroup_8x8<D>& d, simdgroup_8x8<A> a, simdgroup_8x8<B> b, simdgroup_8x8<C> c, LAYERDIFF_LINE) {
    const float2 left(a.elements), right(b.elements), start(c.elements);
    const auto product = host::together(host::MatrixProduct{{left.x, left.y}, {right.x, right.y}, {start.x, start.y}}, line);
    d.elements = vec<D, 2>(product.sum[0], product.sum[1]);
}

template <class D, class A, class B>
void simdgroup_multiply(simdgroup_8x8<D>& d, simdgroup_8x8<A> a, simdgroup_8x8<B> b, LAYERDIFF_LINE) {
    simdgroup_multiply_accumulate(d, a, b, simdgroup_float8x8(0), line);
}

template <class T>
simdgroup_8x8<T> operator*(simdgroup_8x8<T> a, simdgroup_8x8<T> b) { return simdgroup_multiply(a, a, b), a; }
}  // namespace metal
