// The start of a port of the small Mistral in fixtures/models/mistral: embedding, norm, query projection and RoPE.
// Its RoPE has a bug, which docs/metal-port.md finds. It reads three tensors of weights from stdin, as raw f32.
#include <math.h>
#include "layerdiff.h"

enum { VOCABULARY = 101, HIDDEN = 48, HEAD = 8, MAX_TOKENS = 16 };
static struct { float table[VOCABULARY][HIDDEN], norm[HIDDEN], query[HIDDEN][HIDDEN]; } weights;
static float x[MAX_TOKENS][HIDDEN], normed[MAX_TOKENS][HIDDEN], q[MAX_TOKENS][HIDDEN];
static layerdiff_trace *trace;

static void tap(const char *name, const void *rows, size_t count) {
    layerdiff_tap(trace, name, LAYERDIFF_F32, rows, count, HIDDEN, 0);
}

static void rms_norm(float *out, const float *in) {
    float sum = 0;
    for (int i = 0; i < HIDDEN; i++) sum += in[i] * in[i];
    for (int i = 0; i < HIDDEN; i++) out[i] = in[i] / sqrtf(sum / HIDDEN + 2e-5f) * weights.norm[i];
}

static void project(float *out, const float *in) {
    for (int row = 0; row < HIDDEN; row++) {
        out[row] = 0;
        for (int i = 0; i < HIDDEN; i++) out[row] += weights.query[row][i] * in[i];
    }
}

static void rope(float *row, size_t position) {
    for (float *head = row; head < row + HIDDEN; head += HEAD) {
        for (int i = 0; i < HEAD / 2; i++) {
            float angle = (float)position / 2.5f * powf(3000, -2.0f * (float)i / HEAD);
            float *a = &head[2 * i], *b = &head[2 * i + 1], first = *a;
            *a = first * cosf(angle) - *b * sinf(angle);
            *b = *b * cosf(angle) + first * sinf(angle);
        }
    }
}

static void step(const int32_t *tokens, size_t count, size_t start) {
    layerdiff_step(trace, tokens, count, start);
    for (size_t t = 0; t < count; t++) memcpy(x[t], weights.table[tokens[t]], sizeof x[t]);
    tap("model.embed_tokens", x, count);
    for (size_t t = 0; t < count; t++) rms_norm(normed[t], x[t]);
    if (getenv("MORE_TAPS")) tap("model.layers.0.input_layernorm", normed, count);
    for (size_t t = 0; t < count; t++) project(q[t], normed[t]);
    if (getenv("MORE_TAPS")) tap("model.layers.0.self_attn.q_proj", q, count);
    for (size_t t = 0; t < count; t++) rope(q[t], start + t);
    tap("model.layers.0.self_attn.q_rope", q, count);
}

int main(void) {
    const int32_t tokens[] = {1, 17, 80, 42, 5, 99, 63, 28, 7, 54, 31, 76, 12, 90};
    if (fread(&weights, sizeof weights, 1, stdin) != 1) return 1;

    trace = layerdiff_open("port.safetensors");
    layerdiff_metadata(trace, "engine", "my port");
    step(tokens, 12, 0);
    step(tokens + 12, 1, 12);
    step(tokens + 13, 1, 13);
    layerdiff_status status = layerdiff_close(trace);
    if (status != LAYERDIFF_OK) fprintf(stderr, "%s\n", layerdiff_message(status));
    return status != LAYERDIFF_OK;
}
