// Matrices of C columns and R rows, which are stored by column.

namespace metal {

template <class T, int C, int R = C>
struct matrix {
    vec<T, R> columns[C];

    matrix() = default;

    // A number is put on the diagonal.
    template <class U, enable_if_t<host::is_element<U>, int> = 0>
    constexpr matrix(U value) : columns{} {
        for (int i = 0; i < C && i < R; i++) columns[i][i] = T(value);
    }
    template <class U>
    constexpr explicit matrix(const matrix<U, C, R>& other) : columns{} {
        for (int c = 0; c < C; c++) columns[c] = vec<T, R>(other[c]);
    }
    template <class... U, enable_if_t<sizeof...(U) == C * R, int> = 0>
    constexpr matrix(U... values) : columns{} {
        int next = 0;
        ((columns[next / R][next % R] = T(values), next++), ...);
    }
    // These are no templates, so that a column can be a list in braces.
    constexpr matrix(vec<T, R> a, vec<T, R> b) : columns{a, b} { static_assert(C == 2); }
    constexpr matrix(vec<T, R> a, vec<T, R> b, vec<T, R> c) : columns{a, b, c} { static_assert(C == 3); }
    constexpr matrix(vec<T, R> a, vec<T, R> b, vec<T, R> c, vec<T, R> d) : columns{a, b, c, d} {}

    constexpr vec<T, R>& operator[](int column) { return columns[column]; }
    constexpr const vec<T, R>& operator[](int column) const { return columns[column]; }

#define BY_COLUMN(op, Other, operand)                              \
    constexpr matrix& operator op##=(Other other) {                \
        for (int c = 0; c < C; c++) columns[c] op## = operand;     \
        return *this;                                              \
    }                                                              \
    friend constexpr matrix operator op(matrix a, Other b) { return a op## = b; }
    BY_COLUMN(+, matrix, other[c]) BY_COLUMN(-, matrix, other[c]) BY_COLUMN(*, T, other) BY_COLUMN(/, T, other)
#undef BY_COLUMN
    friend constexpr matrix operator*(T a, matrix b) { return b *= a; }
    constexpr matrix& operator*=(const matrix<T, C, C>& other) { return *this = *this * other; }
    constexpr matrix operator-() const { return *this * T(-1); }
};

template <class T, int C, int R>
constexpr matrix<T, R, C> transpose(const matrix<T, C, R>& m) {
    matrix<T, R, C> result(0);
    for (int i = 0; i < C * R; i++) result[i % R][i / R] = m[i / R][i % R];
    return result;
}

template <class T, int C, int R, bool P>
constexpr vec<T, R> operator*(const matrix<T, C, R>& m, const host::Vector<T, C, P>& v) {
    vec<T, R> sum = m[0] * v[0];
    for (int c = 1; c < C; c++) sum += m[c] * v[c];
    return sum;
}

template <class T, int C, int R, bool P>
constexpr vec<T, C> operator*(const host::Vector<T, R, P>& v, const matrix<T, C, R>& m) { return transpose(m) * v; }

template <class T, int K, int R, int C>
constexpr matrix<T, C, R> operator*(const matrix<T, K, R>& a, const matrix<T, C, K>& b) {
    matrix<T, C, R> result(0);
    for (int c = 0; c < C; c++) result[c] = a * b[c];
    return result;
}

template <class T, int N>
constexpr T determinant(const matrix<T, N, N>& m) {
    if constexpr (N == 1) {
        return m[0][0];
    } else {
        T sum = 0;
        for (int skipped = 0; skipped < N; skipped++) {
            matrix<T, N - 1, N - 1> minor(0);
            for (int c = 0; c < N - 1; c++)
                for (int r = 0; r < N - 1; r++) minor[c][r] = m[c + (c >= skipped)][r + 1];
            sum += (skipped % 2 ? -m[skipped][0] : m[skipped][0]) * determinant(minor);
        }
        return sum;
    }
}

#define MATRICES(T, C) \
    typedef matrix<T, C, 2> T##C##x2; typedef matrix<T, C, 3> T##C##x3; typedef matrix<T, C, 4> T##C##x4;
MATRICES(half, 2) MATRICES(half, 3) MATRICES(half, 4) MATRICES(float, 2) MATRICES(float, 3) MATRICES(float, 4)
#undef MATRICES
}  // namespace metal
