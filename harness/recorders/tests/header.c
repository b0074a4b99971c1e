/* Uses layerdiff.h well and badly. It is valid C, C++ and Objective-C. Usage: header SCENARIO PATH */
#include "layerdiff.h"

int main(int count, char **arguments) {
    static const int32_t tokens[] = {7, 8, 9};
    static const float padded[] = {1, 2, -1, 3, 4, -1}, large[1 << 16] = {0};
    static const uint16_t f16[] = {0x3c00, 0xc000}, bf16[] = {0x3f80, 0xc000};
    if (count != 3) return 99;
    const char *scenario = arguments[1];

    layerdiff_trace *trace = layerdiff_open(arguments[2]);
    if (strcmp(scenario, "no step") == 0) layerdiff_tap(trace, "early", LAYERDIFF_F32, padded, 1, 1, 0);
    layerdiff_metadata(trace, "engine", "a \"port\"");
    layerdiff_step(trace, tokens, 2, 0);
    layerdiff_tap(trace, "strided", LAYERDIFF_F32, padded, 2, 2, 3);
    layerdiff_tap(trace, "\"\\\n\xc3\xa9", LAYERDIFF_F16, f16, 2, 1, 0);
    if (strcmp(scenario, "duplicate") == 0) layerdiff_tap(trace, "strided", LAYERDIFF_F32, padded, 2, 2, 3);
    if (strcmp(scenario, "stride") == 0) layerdiff_tap(trace, "narrow", LAYERDIFF_F32, padded, 2, 3, 2);
    if (strcmp(scenario, "overflow") == 0) layerdiff_tap(trace, "huge", LAYERDIFF_F32, padded, SIZE_MAX, 2, 0);
    if (strcmp(scenario, "null") == 0) layerdiff_step(trace, NULL, 1, 0);
    if (strcmp(scenario, "large") == 0) layerdiff_tap(trace, "large", LAYERDIFF_F32, large, 1, 1 << 16, 0);
    layerdiff_step(trace, tokens + 2, 1, 1);
    layerdiff_tap(trace, "strided", LAYERDIFF_BF16, bf16, 1, 2, 0);
    if (strcmp(scenario, "batch") == 0) {
        static const int32_t positions[] = {-1, 0, 2}, parents[] = {-1, -1, 2}, outputs[] = {1, 2};
        layerdiff_batch(trace, tokens, positions, parents, 3);
        layerdiff_list(trace, "outputs", outputs, 2);
    }
    layerdiff_status last = layerdiff_metadata(trace, "allow", "f16-cache");

    layerdiff_status closed = layerdiff_close(trace);
    printf("%s\n%s\n", layerdiff_message(last), layerdiff_message(closed));
    return 0;
}
