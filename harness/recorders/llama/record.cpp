// Feeds token ids through a stock libllama and writes every node of its graphs, for `layerdiff verify`.
//
// OUT.jsonl describes the nodes, OUT.bin holds their values and OUT-tokens.bin the ids. layerdiff finds the taps
// from the ops and edges, and llama.cpp's roundings from each node's backend and the types of its operands, so this
// file knows no model.
//
// SPDX-License-Identifier: MIT OR Apache-2.0
#include <ggml-backend.h>
#include <llama.h>

#include <charconv>
#include <cstdio>
#include <cstdlib>
#include <cstring>
#include <fstream>
#include <iomanip>
#include <iostream>
#include <sstream>
#include <string>
#include <unordered_map>
#include <vector>

namespace {

const char *const USAGE =
    "usage: llama-record MODEL.gguf OUT [--flash] [--f32-cache] [--gpu] ID,ID,... [ID,...]...\n"
    "Each list of ids is one step. Then run: layerdiff verify MODEL.gguf OUT.jsonl";

using Step = std::vector<llama_token>;

struct Recording {
    std::ofstream index, values;
    size_t step = 0;
    // Names repeat, so an operand is told by the number of the node that made it.
    std::unordered_map<const ggml_tensor *, long> ids;
};

[[noreturn]] void fail(const std::string &why) {
    std::cerr << "llama-record: " << why << "\n";
    std::exit(2);
}

Step parse_step(const std::string &text) {
    Step tokens;
    std::istringstream list(text + ",");
    for (std::string id; std::getline(list, id, ',');) {
        const char *last = id.data() + id.size();
        const auto [end, error] = std::from_chars(id.data(), last, tokens.emplace_back());
        if (error != std::errc() || end != last) fail("\"" + text + "\" is no option and no list of ids\n" + USAGE);
    }
    return tokens;
}

// Scores and the cache grow with the context, and are no taps.
bool has_wanted_values(const ggml_tensor *node) {
    const std::string name = node->name;
    for (const char *prefix : {"kq-", "kq_", "cache_"}) {
        if (name.rfind(prefix, 0) == 0) return false;
    }
    return (node->type == GGML_TYPE_F32 || node->type == GGML_TYPE_I32) && !ggml_is_empty(node);
}

// A view's values need not follow each other, so they are gathered by stride.
void write_values(const ggml_tensor *node, std::ostream &out) {
    std::vector<char> bytes(ggml_nbytes(node));
    ggml_backend_tensor_get(node, bytes.data(), 0, bytes.size());
    // The ids of chosen experts are written as f32, like everything else.
    for (size_t at = 0; node->type == GGML_TYPE_I32 && at < bytes.size(); at += sizeof(float)) {
        int32_t id;
        std::memcpy(&id, &bytes[at], sizeof id);
        const float value = id;
        std::memcpy(&bytes[at], &value, sizeof value);
    }
    const auto &ne = node->ne;
    const auto &nb = node->nb;
    const int64_t run = nb[0] == sizeof(float) ? ne[0] : 1;
    for (int64_t row = 0; row < ggml_nrows(node); row++) {
        const size_t start = row % ne[1] * nb[1] + row / ne[1] % ne[2] * nb[2] + row / ne[1] / ne[2] * nb[3];
        for (int64_t at = 0; at < ne[0]; at += run) out.write(&bytes[start + at * nb[0]], run * sizeof(float));
    }
}

// The backend that ran the node. The CPU may write to memory that a GPU's backend has pinned for it.
const char *backend_of(const ggml_tensor *node) {
    ggml_backend_buffer_t buffer = node->view_src ? node->view_src->buffer : node->buffer;
    if (!buffer || ggml_backend_buffer_is_host(buffer)) return "CPU";
    ggml_backend_dev_t device = ggml_backend_buft_get_device(ggml_backend_buffer_get_type(buffer));
    return device ? ggml_backend_reg_name(ggml_backend_dev_backend_reg(device)) : "CPU";
}

bool on_node(ggml_tensor *node, bool is_asking, void *user) {
    if (is_asking) return true;
    Recording &recording = *static_cast<Recording *>(user);
    std::ostream &index = recording.index;
    const long id = recording.ids.emplace(node, recording.ids.size()).first->second;
    const bool is_kept = has_wanted_values(node);
    index << "{\"step\":" << recording.step << ",\"id\":" << id << ",\"name\":" << std::quoted(node->name)
          << ",\"op\":" << std::quoted(ggml_op_desc(node)) << ",\"backend\":" << std::quoted(backend_of(node))
          << ",\"ne\":[" << node->ne[0] << "," << node->ne[1] << "," << node->ne[2] << "," << node->ne[3]
          << "],\"offset\":" << (is_kept ? std::to_string(recording.values.tellp()) : "null") << ",\"src\":[";
    const char *separator = "";
    for (const ggml_tensor *operand : node->src) {
        if (!operand) continue;
        const auto maker = recording.ids.find(operand);
        index << separator << "{\"id\":" << (maker == recording.ids.end() ? -1 : maker->second)
              << ",\"name\":" << std::quoted(operand->name)
              << ",\"type\":" << std::quoted(ggml_type_name(operand->type)) << "}";
        separator = ",";
    }
    index << "]}\n";
    if (is_kept) write_values(node, recording.values);
    return true;
}

void log_errors(ggml_log_level level, const char *text, void *) {
    if (level == GGML_LOG_LEVEL_ERROR) std::fputs(text, stderr);
}

}  // namespace

int main(int count, char **arguments) {
    llama_model_params loading = llama_model_default_params();
    llama_context_params running = llama_context_default_params();
    ggml_backend_dev_t no_devices[] = {nullptr};
    loading.devices = no_devices;
    running.flash_attn_type = LLAMA_FLASH_ATTN_TYPE_DISABLED;
    running.n_ctx = 0;
    std::vector<Step> steps;
    for (int at = 3; at < count; at++) {
        const std::string argument = arguments[at];
        if (argument == "--flash") running.flash_attn_type = LLAMA_FLASH_ATTN_TYPE_ENABLED;
        else if (argument == "--f32-cache") running.type_k = running.type_v = GGML_TYPE_F32;
        else if (argument == "--gpu") loading.devices = nullptr;
        else running.n_ctx += steps.emplace_back(parse_step(argument)).size();
    }
    if (steps.empty()) fail(std::string("no token ids were given\n") + USAGE);
    const std::string path = arguments[1], out = arguments[2];

    Recording recording;
    running.cb_eval = on_node;
    running.cb_eval_user_data = &recording;
    // One step must be one graph.
    running.n_batch = running.n_ubatch = running.n_ctx;
    // Each node is computed alone, so further threads would mostly wait for each other.
    running.n_threads = running.n_threads_batch = 1;
    llama_log_set(log_errors, nullptr);
    ggml_backend_load_all();
    llama_backend_init();
    llama_model *model = llama_model_load_from_file(path.c_str(), loading);
    llama_context *context = model ? llama_init_from_model(model, running) : nullptr;
    if (!context) fail("llama.cpp cannot load " + path);
    const llama_token vocabulary = llama_vocab_n_tokens(llama_model_get_vocab(model));
    for (const Step &step : steps) {
        for (llama_token id : step) {
            if (id < 0 || id >= vocabulary) fail(path + " has no token " + std::to_string(id));
        }
    }

    recording.index.open(out + ".jsonl");
    recording.values.open(out + ".bin", std::ios::binary);
    std::ofstream ids(out + "-tokens.bin", std::ios::binary);
    for (Step &step : steps) {
        ids.write(reinterpret_cast<const char *>(step.data()), step.size() * sizeof(llama_token));
        // The last layer drops the rows of tokens that are not outputs.
        std::vector<int8_t> is_output(step.size(), 1);
        llama_batch batch = llama_batch_get_one(step.data(), step.size());
        batch.logits = is_output.data();
        recording.ids.clear();
        if (llama_decode(context, batch) != 0) fail("llama.cpp failed in step " + std::to_string(recording.step));
        if (!recording.index.flush() || !recording.values.flush() || !ids.flush()) {
            fail("cannot write " + out + ".jsonl and its values; check the folder and the free space");
        }
        recording.step++;
    }
    llama_free(context);
    llama_model_free(model);
}
