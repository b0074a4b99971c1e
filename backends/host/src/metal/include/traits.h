// Metal's scalar types, and its type traits.

typedef unsigned char uchar, uint8_t;
typedef unsigned short ushort, uint16_t;
typedef unsigned int uint, uint32_t;
typedef unsigned long ulong, uint64_t, size_t, uintptr_t;
typedef signed char int8_t;
typedef short int16_t;
typedef int int32_t;
typedef long int64_t, ptrdiff_t, intptr_t;
// With -fnative-half-type, clang rounds the result of every operation on this type.
typedef __fp16 half;

namespace metal {
namespace host {
struct bfloat;
}

using ::size_t, ::ptrdiff_t, ::half;
using nullptr_t = decltype(nullptr);

template <class T, T v>
struct integral_constant {
    static constexpr T value = v;
    using value_type = T;
    using type = integral_constant;
    constexpr operator T() const { return v; }
    constexpr T operator()() const { return v; }
};
template <bool v> using bool_constant = integral_constant<bool, v>;
using true_type = bool_constant<true>;
using false_type = bool_constant<false>;

template <bool, class = void> struct enable_if {};
template <class T> struct enable_if<true, T> { using type = T; };
template <bool v, class T = void> using enable_if_t = typename enable_if<v, T>::type;

template <bool, class T, class> struct conditional { using type = T; };
template <class T, class F> struct conditional<false, T, F> { using type = F; };
template <bool v, class T, class F> using conditional_t = typename conditional<v, T, F>::type;

// MLX uses the names with an underscore.
template <class... T> struct disjunction : bool_constant<(T::value || ...)> {};
template <class... T> struct conjunction : bool_constant<(T::value && ...)> {};
template <class... T> using _disjunction = disjunction<T...>;
template <class... T> using _conjunction = conjunction<T...>;

template <class T> T&& declval();

// A trait that gives its own argument unless a specialisation says otherwise.
#define TRANSFORM(name)                                 \
    template <class T> struct name { using type = T; }; \
    template <class T> using name##_t = typename name<T>::type;
TRANSFORM(type_identity)
TRANSFORM(remove_addrspace)
TRANSFORM(remove_const)
TRANSFORM(remove_volatile)
TRANSFORM(remove_cv)
TRANSFORM(remove_reference)
TRANSFORM(remove_pointer)
TRANSFORM(remove_extent)
TRANSFORM(make_signed)
TRANSFORM(make_unsigned)
TRANSFORM(make_scalar)
#undef TRANSFORM
template <class T> struct remove_const<const T> { using type = T; };
template <class T> struct remove_volatile<volatile T> { using type = T; };
template <class T> struct remove_cv<const T> { using type = T; };
template <class T> struct remove_cv<volatile T> { using type = T; };
template <class T> struct remove_cv<const volatile T> { using type = T; };
template <class T> struct remove_reference<T&> { using type = T; };
template <class T> struct remove_reference<T&&> { using type = T; };
template <class T> struct remove_pointer<T*> { using type = T; };
template <class T> struct remove_pointer<T* const> { using type = T; };
template <class T, size_t N> struct remove_extent<T[N]> { using type = T; };
template <class T> using remove_cvref_t = remove_cv_t<remove_reference_t<T>>;
template <class T> using decay_t = remove_cvref_t<T>;

template <> struct make_unsigned<signed char> { using type = uchar; };
#define SIGNS(T)                                                    \
    template <> struct make_signed<unsigned T> { using type = T; }; \
    template <> struct make_unsigned<T> { using type = unsigned T; };
SIGNS(char) SIGNS(short) SIGNS(int) SIGNS(long)
#undef SIGNS

template <class T, class U> constexpr bool is_same_v = __is_same(T, U);
template <class T, class U> struct is_same : bool_constant<is_same_v<T, U>> {};
template <class T, class U> constexpr bool is_convertible_v = __is_convertible_to(T, U);
template <class T, class U> struct is_convertible : bool_constant<is_convertible_v<T, U>> {};
template <class T, class U> constexpr bool is_base_of_v = __is_base_of(T, U);
template <class T, class U> struct is_base_of : bool_constant<is_base_of_v<T, U>> {};

namespace host {
template <class T, class... Any> constexpr bool is_any = (is_same_v<remove_cv_t<T>, Any> || ...);
}

#define PREDICATE(name, ...)                                  \
    template <class T> constexpr bool name##_v = __VA_ARGS__; \
    template <class T> struct name : bool_constant<name##_v<T>> {};
PREDICATE(is_void, __is_void(T))
PREDICATE(is_const, __is_const(T))
PREDICATE(is_pointer, __is_pointer(T))
PREDICATE(is_reference, __is_reference(T))
PREDICATE(is_array, __is_array(T))
PREDICATE(is_enum, __is_enum(T))
PREDICATE(is_integral, __is_integral(T))
PREDICATE(is_floating_point, host::is_any<T, float, half, host::bfloat>)
PREDICATE(is_arithmetic, is_integral_v<T> || is_floating_point_v<T>)
PREDICATE(is_scalar, is_arithmetic_v<T> || is_pointer_v<T> || is_enum_v<T>)
PREDICATE(is_unsigned, __is_unsigned(T))
PREDICATE(is_signed, is_arithmetic_v<T> && !is_unsigned_v<T>)
#undef PREDICATE

template <class T, size_t N>
struct array {
    using value_type = T;
    T elements[N ? N : 1];
    constexpr T& operator[](size_t at) { return elements[at]; }
    constexpr const T& operator[](size_t at) const { return elements[at]; }
    constexpr T* data() { return elements; }
    constexpr const T* data() const { return elements; }
    constexpr T* begin() { return elements; }
    constexpr const T* begin() const { return elements; }
    constexpr T* end() { return elements + N; }
    constexpr const T* end() const { return elements + N; }
    constexpr size_t size() const { return N; }
};

// A promise to Apple's optimiser that all threads have the same value, which changes no result.
template <class T> using uniform = T;
template <class T> constexpr T make_uniform(T value) { return value; }

template <class To, class From, enable_if_t<sizeof(To) == sizeof(From), int> = 0>
constexpr To as_type(From value) { return __builtin_bit_cast(To, value); }
}  // namespace metal

using metal::as_type;
