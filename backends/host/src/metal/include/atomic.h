// Metal's atomics. One thread runs at a time and is only left at a barrier or a SIMD-group function, so plain code is atomic.

namespace metal {

enum memory_order { memory_order_relaxed, memory_order_acquire, memory_order_release, memory_order_acq_rel, memory_order_seq_cst };
enum thread_scope { thread_scope_thread, thread_scope_simdgroup, thread_scope_threadgroup, thread_scope_device };

template <class T> struct atomic { T value; };
using atomic_bool = atomic<bool>;
using atomic_int = atomic<int>;
using atomic_uint = atomic<uint>;
using atomic_ulong = atomic<ulong>;
using atomic_float = atomic<float>;

template <class... Scope> void atomic_thread_fence(mem_flags, memory_order, Scope...) {}

template <class T> T atomic_load_explicit(const volatile atomic<T>* object, memory_order) { return object->value; }

#define UPDATE(name, ...)                                                                           \
    template <class T>                                                                              \
    T atomic_##name##_explicit(volatile atomic<T>* object, type_identity_t<T> operand, memory_order) { \
        T old = object->value;                                                                      \
        return object->value = __VA_ARGS__, old;                                                    \
    }
UPDATE(store, operand) UPDATE(exchange, operand) UPDATE(fetch_add, old + operand) UPDATE(fetch_sub, old - operand)
UPDATE(fetch_and, old & operand) UPDATE(fetch_or, old | operand) UPDATE(fetch_xor, old ^ operand)
UPDATE(fetch_max, max(old, operand)) UPDATE(fetch_min, min(old, operand))
UPDATE(max, max(old, operand)) UPDATE(min, min(old, operand))
#undef UPDATE

// This compares bits, so that a loop around it ends on a NaN too.
template <class T>
bool atomic_compare_exchange_weak_explicit(volatile atomic<T>* object, T* expected, type_identity_t<T> desired, memory_order, memory_order) {
    T old = object->value;
    bool is_expected = __builtin_memcmp(&old, expected, sizeof(T)) == 0;
    if (is_expected) object->value = desired;
    *expected = old;
    return is_expected;
}
}  // namespace metal
