// Scalars, vectors, matrices and their functions, with values from the Metal Shading Language Specification.
#include "check.h"

static_assert(sizeof(float3) == 16 && alignof(float3) == 16 && sizeof(half3) == 8 && alignof(uchar2) == 2, "");
static_assert(sizeof(packed_float3) == 12 && alignof(packed_float3) == 4 && sizeof(packed_half3) == 6, "");
static_assert(sizeof(float2x3) == 32 && sizeof(half4x2) == 16 && alignof(long4) == 32 && sizeof(bfloat4) == 8, "");
static_assert(is_same_v<decltype(1.0), float> && is_same_v<decltype(1.h * 2), half>, "");
static_assert(is_same_v<decltype(1.0bf * 2), bfloat> && is_same_v<decltype(1.0bf * 2.0), float>, "");
static_assert(numeric_limits<half>::max() == 65504 && numeric_limits<half>::epsilon() == 0x1p-10, "");
static_assert(numeric_limits<float>::min() == FLT_MIN && numeric_limits<short>::lowest() == -32768, "");
static_assert(numeric_limits<bfloat>::max() == BFLT_MAX && int3(4, 5, 6)[2] == 6, "");

kernel void checks(CHECKS) {
    START;
    // The optimiser cannot know that this is 1.
    const int one = index + 1;

    // Each operation rounds, with ties to even.
    const half big = 2048 * one;
    CHECK(big + 1.0h + 1.0h == 2048.0, big + 3.0h == 2052.0, isinf(big * big / big));
    CHECK(half2(big) + 1 + 1 == half2(2048));
    bfloat brain = bfloat(256 * one);
    CHECK(brain + 1.0bf + 1.0bf == 256.0, brain + 3 == 260.0, brain + 1.0 == 257.0);
    CHECK(bfloat(integral_constant<int, 3>()) == 3);
    brain += 1;
    CHECK(as_type<ushort>(brain) == 0x4380, isnan(bfloat(as_type<float>(0x7f800001))));
    CHECK(16777216.0 + one == 16777216.0, 0xe + 1 == 15, 1e1 == 10);

    float4 v(float2(one, 2), 3, 4.h);
    CHECK(v.wzyx == float4(4, 3, 2, 1), v.rgb == float3(1, 2, 3), v.a == 4, v[2] == 3);
    float3 listed = {v.x, 2}, alone = {5};
    CHECK(listed == float3(1, 2, 0), alone == float3(5, 0, 0), float2(5) == float2(5, 5));
    v.zx = v.xz;
    v.yw *= 2;
    CHECK(v == float4(3, 4, 1, 8));
    CHECK((int4)(v / -2) == int4(-1, -2, 0, -4), static_cast<half4>(v) == half4(3, 4, 1, 8));
    CHECK(select(v, -v, v > 3) == float4(3, -4, 1, -8), !any(v < 0));
    CHECK(uchar2(200) + uchar2(100 * one) == uchar2(44), (uint2(1, 2) << 4 | 1) == uint2(17, 33));
    CHECK(as_type<uchar4>(1.0f * one) == uchar4(0, 0, 0x80, 0x3f), as_type<uint>(half2(1, -2)) == 0xc0003c00);
    packed_float3 packed = v.xyz;
    CHECK(dot(packed, float3(1, 10, 100)) == 143, cross(v.xyz, float3(0, 0, 1)) == float3(4, -3, 0));
    CHECK(length(v.xy) == 5, distance(v.xy, float2(3, 1)) == 3, normalize(v.xy) == float2(0.6, 0.8));

    float2x2 m(float2(one, 2), float2(3, 4));
    CHECK(m * float2(1, 10) == float2(31, 42), float2(1, 10) * m == float2(21, 43), determinant(m) == -2);
    CHECK((m * m)[1] == float2(15, 22), transpose(m)[0] == float2(1, 3), half2x2(m + float2x2(5))[1] == half2(3, 9));

    const float x = 2.5 * one;
    CHECK(rint(x) == 2, round(x) == 3, trunc(-x) == -2, fract(-x) == 0.5, fmod(-x, 2.0) == -0.5);
    CHECK(fract(-1e-10 * one) < 1, fmax(NAN, x) == x, min(x, NAN) == x, sign(-x) == -1, saturate(x) == 1);
    CHECK(clamp(v, 2, 4) == float4(3, 4, 2, 4), mix(2.0, 4.0, x) == 7, step(3.0, v) == float4(1, 1, 0, 1));
    CHECK(smoothstep(0.0, 10.0, x) == 0.15625, median3(x, 9.0, 1.0) == x, ldexp(x, 2) == 10, sinpi(x) == 1);
    CHECK(cospi(x) == 0, nextafter(big, 0.0h) == 2047, fma(x, 0.1, -0.25) > 0, isnan(powr(-x, 2.0)));
    NEAR(fast::exp(float2(one, 0)), float2(2.7182818, 1));
    NEAR(precise::rsqrt(x), 0.6324555);
    NEAR(atan2(x, x), M_PI_4_F);
    int exponent;
    CHECK(frexp(x, exponent) == 0.625, exponent == 2, sqrt(2.0h * one) == 1.4140625);

    CHECK(clz(uchar(one)) == 7, ctz(8u * one) == 3, popcount(short(-one)) == 16, clz(one - 1) == 32);
    CHECK(mulhi(0x80000000u, 6u * one) == 3, addsat(char(100), char(100 * one)) == 127, rhadd(one, 2) == 2);
    CHECK(rotate(uchar(0x81), uchar(one)) == 3, reverse_bits(ushort(one)) == 0x8000, absdiff(-3, one) == 4);
    CHECK(extract_bits(0xf0 * one, 4, 4) == -1, extract_bits(0xf0u, 4, 4) == 15, insert_bits(0xfffu, 0u, 4, 4) == 0xf0f);
    END;
}
