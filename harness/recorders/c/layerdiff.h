/* Writes a trace that `layerdiff verify` can judge. For C99, C++, Objective-C and Swift; nothing to link.
 *
 *     layerdiff_trace *trace = layerdiff_open("run.safetensors");
 *     layerdiff_step(trace, tokens, count, 0);
 *     layerdiff_tap(trace, "model.layers.0.input_layernorm", LAYERDIFF_F16, normed, count, hidden, 0);
 *     layerdiff_status status = layerdiff_close(trace);
 *     if (status != LAYERDIFF_OK) puts(layerdiff_message(status));
 *
 * After an error every call does nothing and returns that error, so it is enough to check the last.
 * Values go straight to PATH.values and the header to PATH.partial, which layerdiff_close joins and renames.
 * Strings are UTF-8. A trace belongs to one thread at a time.
 *
 * SPDX-License-Identifier: MIT OR Apache-2.0 */
#ifndef LAYERDIFF_H
#define LAYERDIFF_H

#include <inttypes.h>
#include <stdio.h>
#include <stdlib.h>
#include <string.h>

#ifdef _WIN32
/* This is declared here because windows.h would fill the including file with macros. */
#ifdef __cplusplus
extern "C"
#endif
__declspec(dllimport) int __stdcall MoveFileExA(const char *from, const char *to, unsigned long flags);
#endif

typedef enum layerdiff_dtype { LAYERDIFF_F32, LAYERDIFF_F16, LAYERDIFF_BF16 } layerdiff_dtype;

typedef enum layerdiff_status {
    LAYERDIFF_OK,
    LAYERDIFF_CANNOT_WRITE,
    LAYERDIFF_NO_MEMORY,
    LAYERDIFF_BAD_ARGUMENT,
    LAYERDIFF_NO_STEP,
    LAYERDIFF_DUPLICATE
} layerdiff_status;

/* Names that end in an underscore, and the fields of the structs, are private. */
typedef struct layerdiff_strings_ {
    char *bytes; /* One string after another, each with its NUL. */
    size_t length;
} layerdiff_strings_;

typedef struct layerdiff_trace {
    layerdiff_status status;
    char *path, *header_path, *values_path;
    FILE *header, *values;
    uint64_t steps, offset;
    int has_lists;
    layerdiff_strings_ names;    /* The current step's. */
    layerdiff_strings_ metadata; /* Keys and values in turn. */
} layerdiff_trace;

static inline layerdiff_status layerdiff_check_(layerdiff_trace *trace, int holds, layerdiff_status otherwise) {
    if (!trace) return LAYERDIFF_NO_MEMORY;
    if (!holds && trace->status == LAYERDIFF_OK) trace->status = otherwise;
    return trace->status;
}

static inline layerdiff_status layerdiff_check_files_(layerdiff_trace *trace) {
    return layerdiff_check_(trace, !ferror(trace->header) && !ferror(trace->values), LAYERDIFF_CANNOT_WRITE);
}

static inline char *layerdiff_join_(const char *first, const char *second) {
    size_t size = strlen(first) + strlen(second) + 1;
    char *joined = (char *)malloc(size);
    if (joined) snprintf(joined, size, "%s%s", first, second);
    return joined;
}

static inline layerdiff_status layerdiff_push_(layerdiff_trace *trace, layerdiff_strings_ *list, const char *text) {
    size_t size = strlen(text) + 1;
    char *bytes = (char *)realloc(list->bytes, list->length + size);
    if (bytes) {
        memcpy(bytes + list->length, text, size);
        list->bytes = bytes;
        list->length += size;
    }
    return layerdiff_check_(trace, bytes != NULL, LAYERDIFF_NO_MEMORY);
}

static inline void layerdiff_escape_(FILE *file, const char *text) {
    for (; *text; text++) {
        unsigned char byte = (unsigned char)*text;
        if (byte < ' ' || byte == '"' || byte == '\\') fprintf(file, "\\u%04x", (unsigned)byte);
        else fputc(byte, file);
    }
}

/* Adds a tensor of `size` bytes to the header. `shape` is what goes between the brackets. */
static inline layerdiff_status layerdiff_announce_(layerdiff_trace *trace, const char *name, const char *dtype,
                                                   const char *shape, uint64_t size) {
    for (size_t at = 0; at < trace->names.length; at += strlen(trace->names.bytes + at) + 1) {
        if (strcmp(trace->names.bytes + at, name) == 0) return layerdiff_check_(trace, 0, LAYERDIFF_DUPLICATE);
    }
    fprintf(trace->header, "\"%" PRIu64 "/", trace->steps - 1);
    layerdiff_escape_(trace->header, name);
    fprintf(trace->header, "\":{\"dtype\":\"%s\",\"shape\":[%s],\"data_offsets\":[%" PRIu64 ",%" PRIu64 "]},", dtype,
            shape, trace->offset, trace->offset + size);
    trace->offset += size;
    return layerdiff_push_(trace, &trace->names, name);
}

/* Moves a file over any older one, which `rename` refuses to do on Windows. */
static inline int layerdiff_replace_(const char *from, const char *to) {
#ifdef _WIN32
    return MoveFileExA(from, to, 1 /* MOVEFILE_REPLACE_EXISTING */) != 0;
#else
    return rename(from, to) == 0;
#endif
}

/* Ends the header, appends the values and fills in the header's length. */
static inline void layerdiff_assemble_(layerdiff_trace *trace) {
    char chunk[16384];
    size_t count;
    fprintf(trace->header, "\"__metadata__\":{\"layerdiff_version\":\"%d\"", trace->has_lists ? 2 : 1);
    for (size_t at = 0; at < trace->metadata.length; at += strlen(trace->metadata.bytes + at) + 1) {
        fputs(",\"", trace->header);
        layerdiff_escape_(trace->header, trace->metadata.bytes + at);
        at += strlen(trace->metadata.bytes + at) + 1;
        fputs("\":\"", trace->header);
        layerdiff_escape_(trace->header, trace->metadata.bytes + at);
        fputc('"', trace->header);
    }
    fputs("}}", trace->header);
    long end = ftell(trace->header);
    for (; end > 0 && end % 8 != 0; end++) fputc(' ', trace->header);
    uint64_t length = (uint64_t)end - sizeof length;

    int is_whole = end > 0 && fflush(trace->values) == 0 && fseek(trace->values, 0, SEEK_SET) == 0;
    while (is_whole && (count = fread(chunk, 1, sizeof chunk, trace->values)) > 0) {
        is_whole = fwrite(chunk, 1, count, trace->header) == count;
    }
    is_whole = is_whole && fseek(trace->header, 0, SEEK_SET) == 0 && fwrite(&length, 8, 1, trace->header) == 1;
    layerdiff_check_(trace, is_whole, LAYERDIFF_CANNOT_WRITE);
    layerdiff_check_files_(trace);
}

/* Starts a trace. Whatever this returns, NULL included, can be passed to the other functions. */
static inline layerdiff_trace *layerdiff_open(const char *path) {
    const uint16_t one = 1;
    layerdiff_trace *trace = (layerdiff_trace *)calloc(1, sizeof *trace);
    /* The format is little-endian, and values are written as they lie in memory. */
    if (layerdiff_check_(trace, path && *path && *(const char *)&one, LAYERDIFF_BAD_ARGUMENT)) return trace;
    trace->path = layerdiff_join_(path, "");
    trace->header_path = layerdiff_join_(path, ".partial");
    trace->values_path = layerdiff_join_(path, ".values");
    if (layerdiff_check_(trace, trace->path && trace->header_path && trace->values_path, LAYERDIFF_NO_MEMORY)) {
        return trace;
    }
    trace->header = fopen(trace->header_path, "wb");
    trace->values = fopen(trace->values_path, "w+b");
    if (layerdiff_check_(trace, trace->header && trace->values, LAYERDIFF_CANNOT_WRITE)) return trace;
    fputs("........{", trace->header); /* Eight bytes for the header's length. */
    return trace;
}

/* Sets "engine", a name for reports; "allow", the roundings that --allow would name, with commas; "rank", such as
 * "0/2" for the first of two tensor-parallel processes; or "unmodelled", a sentence that names something the engine
 * did and a trace cannot describe, such as a cache that drops tokens. */
static inline layerdiff_status layerdiff_metadata(layerdiff_trace *trace, const char *key, const char *value) {
    layerdiff_status status = layerdiff_check_(trace, key && value, LAYERDIFF_BAD_ARGUMENT);
    if (status) return status;
    trace->has_lists |= strcmp(key, "rank") == 0;
    layerdiff_push_(trace, &trace->metadata, key);
    return layerdiff_push_(trace, &trace->metadata, value);
}

static inline layerdiff_status layerdiff_integers_(layerdiff_trace *trace, const char *name, const int32_t *values,
                                                   size_t count) {
    char shape[24];
    snprintf(shape, sizeof shape, "%zu", count);
    layerdiff_announce_(trace, name, "I32", shape, (uint64_t)count * sizeof *values);
    if (values) fwrite(values, sizeof *values, count, trace->values);
    return layerdiff_check_files_(trace);
}

/* Begins a step of `count` tokens, the first of them at position `start`. */
static inline layerdiff_status layerdiff_step(layerdiff_trace *trace, const int32_t *tokens, size_t count,
                                              size_t start) {
    int fits = count > 0 && count <= INT32_MAX && start <= INT32_MAX - count;
    layerdiff_status status = layerdiff_check_(trace, tokens && fits, LAYERDIFF_BAD_ARGUMENT);
    if (status) return status;
    trace->steps++;
    trace->names.length = 0;
    layerdiff_integers_(trace, "tokens", tokens, count);
    layerdiff_integers_(trace, "positions", NULL, count);
    for (size_t index = 0; index < count; index++) {
        int32_t position = (int32_t)(start + index);
        fwrite(&position, sizeof position, 1, trace->values);
    }
    return layerdiff_check_files_(trace);
}

/* Gives the current step one of the trace format's further lists, such as "outputs" or "given". */
static inline layerdiff_status layerdiff_list(layerdiff_trace *trace, const char *name, const int32_t *values,
                                              size_t count) {
    int is_given = name && *name && values && count > 0 && count <= INT32_MAX;
    layerdiff_status status = layerdiff_check_(trace, is_given, LAYERDIFF_BAD_ARGUMENT);
    if (status || (status = layerdiff_check_(trace, trace->steps > 0, LAYERDIFF_NO_STEP))) return status;
    trace->has_lists = 1;
    return layerdiff_integers_(trace, name, values, count);
}

/* Begins a step with several sequences. Each token has a position, which is -1 for padding, and a parent: the row of
 * the token before it in its sequence, or -1 for the first. Rows count from 0 over all steps, padding included. */
static inline layerdiff_status layerdiff_batch(layerdiff_trace *trace, const int32_t *tokens, const int32_t *positions,
                                               const int32_t *parents, size_t count) {
    int is_given = tokens && positions && parents && count > 0 && count <= INT32_MAX;
    layerdiff_status status = layerdiff_check_(trace, is_given, LAYERDIFF_BAD_ARGUMENT);
    if (status) return status;
    trace->steps++;
    trace->names.length = 0;
    layerdiff_integers_(trace, "tokens", tokens, count);
    layerdiff_integers_(trace, "positions", positions, count);
    return layerdiff_list(trace, "parents", parents, count);
}

/* Records `rows` rows of `width` values: one row a token of the step, or only those of its outputs.
 * `row_stride` is the distance between rows in values, or 0 if they follow each other.
 * The values are copied before this returns. */
static inline layerdiff_status layerdiff_tap(layerdiff_trace *trace, const char *name, layerdiff_dtype dtype,
                                             const void *values, size_t rows, size_t width, size_t row_stride) {
    char shape[48];
    size_t size = dtype == LAYERDIFF_F32 ? 4 : 2, stride = row_stride ? row_stride : width;
    const char *type = dtype == LAYERDIFF_F32 ? "F32" : dtype == LAYERDIFF_F16 ? "F16" : "BF16";
    int fits = rows > 0 && width > 0 && width <= stride && stride <= SIZE_MAX / size / rows;
    int is_given = name && *name && values && (unsigned)dtype <= (unsigned)LAYERDIFF_BF16;
    layerdiff_status status = layerdiff_check_(trace, is_given && fits, LAYERDIFF_BAD_ARGUMENT);
    if (status || (status = layerdiff_check_(trace, trace->steps > 0, LAYERDIFF_NO_STEP))) return status;
    snprintf(shape, sizeof shape, "%zu,%zu", rows, width);
    if (layerdiff_announce_(trace, name, type, shape, (uint64_t)rows * width * size)) return trace->status;
    for (size_t row = 0; row < rows; row++) {
        fwrite((const char *)values + row * stride * size, size, width, trace->values);
    }
    return layerdiff_check_files_(trace);
}

/* Moves the trace into place and frees `trace`. After an error, whatever was at the path is unchanged. */
static inline layerdiff_status layerdiff_close(layerdiff_trace *trace) {
    if (!trace) return LAYERDIFF_NO_MEMORY;
    if (!layerdiff_check_(trace, trace->steps > 0, LAYERDIFF_NO_STEP)) layerdiff_assemble_(trace);
    if (trace->values) {
        fclose(trace->values);
        remove(trace->values_path);
    }
    if (trace->header) {
        int is_whole = fclose(trace->header) == 0 && trace->status == LAYERDIFF_OK;
        is_whole = is_whole && layerdiff_replace_(trace->header_path, trace->path);
        if (layerdiff_check_(trace, is_whole, LAYERDIFF_CANNOT_WRITE)) remove(trace->header_path);
    }
    layerdiff_status status = trace->status;
    free(trace->path);
    free(trace->header_path);
    free(trace->values_path);
    free(trace->names.bytes);
    free(trace->metadata.bytes);
    free(trace);
    return status;
}

/* What a status means, in one line. */
static inline const char *layerdiff_message(layerdiff_status status) {
    switch (status) {
    case LAYERDIFF_OK: return "no error";
    case LAYERDIFF_CANNOT_WRITE: return "cannot write the trace; check its folder and the free space";
    case LAYERDIFF_NO_MEMORY: return "out of memory";
    case LAYERDIFF_BAD_ARGUMENT: return "an argument is null, empty or too large, or a stride is under the width";
    case LAYERDIFF_NO_STEP: return "no step has begun; call layerdiff_step first";
    case LAYERDIFF_DUPLICATE: return "a step has two taps of one name; put the layer's number in the name";
    }
    return "not a layerdiff_status";
}

#endif
