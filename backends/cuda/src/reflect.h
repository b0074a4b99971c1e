// Tells the types of a kernel's parameters, as words that `signature.rs` reads. It includes nothing, and compiles with
// NVRTC and with a host's compiler.
#pragma once

namespace layerdiff {

using Size = decltype(sizeof(0));

// In the order of `SCALARS` in signature.rs.
enum class Scalar : unsigned { BOOL, I8, U8, I16, U16, I32, U32, I64, U64, F16, BF16, F32, F64, NONE };

// A type that is `COUNT` numbers in a row. A language specialises `Numbers` for its halves, vectors and atomics.
template <Scalar SCALAR, unsigned COUNT = 1>
struct NumbersOf {
    static constexpr Scalar scalar = SCALAR;
    static constexpr unsigned count = COUNT;
};

template <class T, class = void>
struct Numbers : NumbersOf<Scalar::NONE> {};

template <bool>
struct When {};
template <>
struct When<true> {
    using True = void;
};

template <class T>
struct Numbers<T, typename When<__is_enum(T)>::True> : Numbers<__underlying_type(T)> {};

// The types of one size are neighbours in `Scalar`, with the signed one first.
constexpr Scalar integer(Size bytes, bool is_unsigned) {
    return Scalar((bytes == 8 ? 7 : bytes == 4 ? 5 : 2 * bytes - 1) + is_unsigned);
}

#define LAYERDIFF_INTEGER(T) \
    template <>              \
    struct Numbers<T> : NumbersOf<integer(sizeof(T), (static_cast<T>(-1) > 0))> {};
LAYERDIFF_INTEGER(char)
LAYERDIFF_INTEGER(signed char)
LAYERDIFF_INTEGER(unsigned char)
LAYERDIFF_INTEGER(short)
LAYERDIFF_INTEGER(unsigned short)
LAYERDIFF_INTEGER(int)
LAYERDIFF_INTEGER(unsigned)
LAYERDIFF_INTEGER(long)
LAYERDIFF_INTEGER(unsigned long)
LAYERDIFF_INTEGER(long long)
LAYERDIFF_INTEGER(unsigned long long)
template <>
struct Numbers<bool> : NumbersOf<Scalar::BOOL> {};
template <>
struct Numbers<float> : NumbersOf<Scalar::F32> {};
template <>
struct Numbers<double> : NumbersOf<Scalar::F64> {};

constexpr unsigned bytes_of(Scalar scalar) {
    return "\1\1\1\2\2\4\4\10\10\2\2\4\10\1"[unsigned(scalar)];
}

template <Size... I>
struct Indices {
    template <Size... EXTRA>
    using Doubled = Indices<I..., (sizeof...(I) + I)..., EXTRA...>;
};

template <Size N>
auto indices_below() {
    if constexpr (N == 0) {
        return Indices<>{};
    } else if constexpr (N % 2 == 0) {
        return typename decltype(indices_below<N / 2>())::template Doubled<>{};
    } else {
        return typename decltype(indices_below<N / 2>())::template Doubled<N - 1>{};
    }
}

template <Size N>
using IndicesBelow = decltype(indices_below<N>());

struct Words {
    static constexpr unsigned CAPACITY = 16383;
    unsigned count, words[CAPACITY];

    void push(unsigned word) {
        if (count < CAPACITY) words[count++] = word;
    }
};

// C++ cannot list the members of a struct. But `T{probe, probe, ...}` gives a probe to each number in it, through nested
// structs and arrays, if a probe converts to numbers only. The probe learns the number's type, and marks its bytes.
struct Mark {
    Size member;
    Scalar scalar;
    unsigned count;
};

struct Probe {
    Mark* mark;
    Size member;

    template <class T, class = typename When<Numbers<T>::scalar != Scalar::NONE>::True>
    operator T() const {
        const bool is_marked = member == mark->member;
        if (is_marked) *mark = {member, Numbers<T>::scalar, Numbers<T>::count};
        T value{};
        for (Size byte = 0; byte < sizeof(T); byte++) reinterpret_cast<unsigned char*>(&value)[byte] = is_marked;
        return value;
    }
};

struct Anything {
    template <class T>
    operator T() const;
};

template <class T, class... Last, Size... I>
auto takes(Indices<I...>, int) -> decltype(T{Probe{nullptr, I}..., Last{}...}, char());
template <class T, class... Last>
int takes(...);

// The most probes that `T` takes, which is at least `LOW` and at most `HIGH`.
template <class T, Size LOW, Size HIGH>
constexpr Size count_members() {
    constexpr Size middle = (LOW + HIGH + 1) / 2;
    if constexpr (LOW == HIGH) {
        return LOW;
    } else if constexpr (sizeof(takes<T>(IndicesBelow<middle>{}, 0)) == 1) {
        return count_members<T, middle, HIGH>();
    } else {
        return count_members<T, LOW, middle - 1>();
    }
}

template <class T>
struct Holder {
    T value;
};

template <class T, Size... I>
void copy_marked(Mark& mark, unsigned char* bytes, Indices<I...>) {
    const T value{Probe{&mark, I}...};
    for (Size byte = 0; byte < sizeof(T); byte++) bytes[byte] = reinterpret_cast<const unsigned char*>(&value)[byte];
}

// Pushes the offset and type of each number in `T`. It fails if `T` has anything else, such as a pointer or a bit field.
template <class T>
bool describe_fields(Words& words) {
    constexpr Size MAX_MEMBERS = 512;
    constexpr Size members = count_members<T, 0, (sizeof(T) < MAX_MEMBERS ? sizeof(T) : MAX_MEMBERS)>();
    if constexpr (members == 0 || sizeof(takes<T, Anything>(IndicesBelow<members>{}, 0)) == 1) {
        return false;
    } else {
        unsigned char plain[sizeof(T)], marked[sizeof(T)];
        Mark mark{members, Scalar::NONE, 0};
        copy_marked<T>(mark, plain, IndicesBelow<members>{});
        Size offset = 0;
        for (mark.member = 0; mark.member < members; mark.member++) {
            copy_marked<T>(mark, marked, IndicesBelow<members>{});
            const unsigned size = bytes_of(mark.scalar);
            for (Size found = 0; found < size * mark.count; offset++) {
                if (offset == sizeof(T)) return false;
                found = marked[offset] == 1 && plain[offset] == 0 ? found + 1 : 0;
            }
            for (unsigned left = mark.count; left > 0; left--) {
                words.push(offset - left * size);
                words.push(unsigned(mark.scalar));
            }
        }
        return true;
    }
}

enum Kind : unsigned { CONSTANT_POINTER, POINTER, VALUE };

// A value is its kind, its size, the count of its numbers, and the offset and type of each.
template <class P>
struct Parameter {
    static void describe(Words& words) {
        words.push(VALUE), words.push(sizeof(P)), words.push(0);
        const unsigned start = words.count;
        if (!describe_fields<Holder<P>>(words)) words.count = start;
        words.words[start - 1] = (words.count - start) / 2;
    }
};

// A pointer is its kind and the type of its numbers.
template <class T, Kind KIND = POINTER>
struct Pointee {
    static void describe(Words& words) { words.push(KIND), words.push(unsigned(Numbers<T>::scalar)); }
};
template <class T>
struct Pointee<const T> : Pointee<T, CONSTANT_POINTER> {};
template <class T>
struct Pointee<volatile T> : Pointee<T> {};
template <class T>
struct Pointee<const volatile T> : Pointee<const T> {};

template <class T>
struct Parameter<T*> : Pointee<T> {};
template <class T>
struct Parameter<T&> : Pointee<T> {};
template <class T>
struct Parameter<const T&> : Parameter<T> {};

template <class P>
void describe(Words& words) {
    Parameter<P>::describe(words);
}

template <class... P>
void describe_all(Words& words, void (*)(P...)) {
    (describe<P>(words), ...);
}

// For `decltype`, which does not take the address of a template's instance in every compiler.
template <class... P>
auto pointer_to(void (*)(P...)) -> void (*)(P...);

}  // namespace layerdiff
