// Feeds token ids through a stock libllama and writes every node of its graphs, for `layerdiff verify`.
//
// OUT.jsonl describes the nodes, OUT.bin holds their values and OUT-tokens.bin the ids. layerdiff finds the taps
// from the ops and edges, and llama.cpp's roundings from each node's backend and the types of its operands, so this
// file knows no model.
//
// SPDX-License-Identifier: MIT OR Apache-2.0
#include <ggml-backend.h>
#include <llama.h>

#include <algorithm>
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
#include <utility>
#include <vector>

namespace {

const char *const USAGE =
    "usage: llama-record MODEL.gguf OUT [--flash] [--f32-cache] [--gpu] [--separate-caches] STEP...\n"
    "A step is a list of ids, such as 5,6,7, or a list for each of several sequences, such as 5,6/9//4.\n"
    "Between steps, 1=0:5 gives sequence 1 the first 5 tokens of sequence 0, and 1=1:0 frees it.\n"
    "Then run: layerdiff verify MODEL.gguf OUT.jsonl";

using Tokens = std::vector<llama_token>;

// A step with tokens for each sequence, or else what `target` is to keep of `source`.
struct Move {
    std::vector<Tokens> sequences;
    llama_seq_id target = 0, source = 0;
    llama_pos kept = 0;
};

struct Recording {
    std::ofstream index, values;
    // The steps that have begun, and the graphs that the last of them has run.
    size_t step = 0, graphs = 0;
    // The parents of the step's tokens as JSON, until its first node has taken them.
    std::string parents;
    // Names repeat, so an operand is told by the number of the node that made it.
    std::unordered_map<const ggml_tensor *, long> ids;
};

[[noreturn]] void fail(const std::string &why) {
    std::cerr << "llama-record: " << why << "\n";
    std::exit(2);
}

Tokens parse_numbers(const std::string &text, const std::string &argument) {
    Tokens numbers;
    std::istringstream list(text + ",");
    for (std::string id; !text.empty() && std::getline(list, id, ',');) {
        const char *last = id.data() + id.size();
        const auto [end, error] = std::from_chars(id.data(), last, numbers.emplace_back());
        if (error != std::errc() || end != last) fail("\"" + argument + "\" is no option and no list of ids\n" + USAGE);
    }
    return numbers;
}

Move parse_move(const std::string &argument) {
    Move move;
    if (const size_t equals = argument.find('='), colon = argument.find(':'); equals < colon && colon != argument.npos) {
        std::string list = argument;
        list[equals] = list[colon] = ',';
        const Tokens numbers = parse_numbers(list, argument);
        if (numbers.size() != 3 || *std::min_element(numbers.begin(), numbers.end()) < 0) fail(USAGE);
        return {{}, numbers[0], numbers[1], numbers[2]};
    }
    std::istringstream lists(argument + "/");
    for (std::string list; std::getline(lists, list, '/');) move.sequences.push_back(parse_numbers(list, argument));
    if (argument.find_first_not_of('/') == argument.npos) fail(std::string("a step has no token ids\n") + USAGE);
    return move;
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
    index << "{\"step\":" << recording.step - 1 << ",\"id\":" << id << ",\"name\":" << std::quoted(node->name)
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
    index << "]" << std::exchange(recording.parents, "") << "}\n";
    recording.graphs += std::strcmp(node->name, "result_output") == 0;
    if (is_kept) write_values(node, recording.values);
    return true;
}

void log_errors(ggml_log_level level, const char *text, void *) {
    if (level == GGML_LOG_LEVEL_ERROR) std::fputs(text, stderr);
}

// Feeds a context, and knows which rows of the run each of its sequences holds.
struct Feeder {
    llama_context *context;
    Recording &recording;
    std::ofstream ids;
    std::vector<std::vector<long>> held;
    long rows = 0;

    void share(const Move &move) {
        llama_memory_t memory = llama_get_memory(context);
        std::vector<long> kept = held[move.source];
        kept.resize(std::min<size_t>(kept.size(), move.kept));
        if (move.source != move.target) {
            llama_memory_seq_rm(memory, move.target, -1, -1);
            llama_memory_seq_cp(memory, move.source, move.target, -1, -1);
        }
        if (!llama_memory_seq_rm(memory, move.target, kept.size(), -1)) {
            fail("llama.cpp cannot cut this model's state short; keep all of a sequence, or none");
        }
        held[move.target] = kept;
    }

    void step(const Move &move) {
        llama_batch batch = llama_batch_init(llama_n_batch(context), 0, 1);
        std::string parents;
        for (size_t sequence = 0; sequence < move.sequences.size(); sequence++) {
            for (llama_token id : move.sequences[sequence]) {
                const int32_t at = batch.n_tokens++;
                std::vector<long> &own = held[sequence];
                batch.token[at] = id;
                batch.pos[at] = own.size();
                batch.n_seq_id[at] = 1;
                batch.seq_id[at][0] = sequence;
                // The last layer drops the rows of tokens that are not outputs.
                batch.logits[at] = 1;
                parents += (at ? "," : "") + std::to_string(own.empty() ? -1 : own.back());
                own.push_back(rows++);
            }
        }
        ids.write(reinterpret_cast<const char *>(batch.token), batch.n_tokens * sizeof(llama_token));
        recording.ids.clear();
        recording.graphs = 0;
        recording.parents = ",\"parents\":[" + parents + "]";
        const std::string name = "step " + std::to_string(recording.step++);
        if (llama_decode(context, batch) != 0) fail("llama.cpp failed in " + name);
        if (recording.graphs > 1) {
            fail("llama.cpp split " + name + "; with a recurrent model or --separate-caches, give neighbouring "
                 "sequences as many tokens each, or give each a step of its own");
        }
        llama_batch_free(batch);
    }
};

}  // namespace

int main(int count, char **arguments) {
    llama_model_params loading = llama_model_default_params();
    llama_context_params running = llama_context_default_params();
    ggml_backend_dev_t no_devices[] = {nullptr};
    loading.devices = no_devices;
    running.flash_attn_type = LLAMA_FLASH_ATTN_TYPE_DISABLED;
    running.n_ctx = 0;
    running.kv_unified = true;
    std::vector<Move> moves;
    for (int at = 3; at < count; at++) {
        const std::string argument = arguments[at];
        if (argument == "--flash") running.flash_attn_type = LLAMA_FLASH_ATTN_TYPE_ENABLED;
        else if (argument == "--f32-cache") running.type_k = running.type_v = GGML_TYPE_F32;
        else if (argument == "--gpu") loading.devices = nullptr;
        else if (argument == "--separate-caches") running.kv_unified = false;
        else moves.push_back(parse_move(argument));
    }
    for (const Move &move : moves) {
        const size_t sequences = std::max({move.sequences.size(), size_t(move.target) + 1, size_t(move.source) + 1});
        running.n_seq_max = std::max<size_t>(running.n_seq_max, sequences);
        for (const Tokens &tokens : move.sequences) running.n_ctx += tokens.size();
    }
    if (running.n_ctx == 0) fail(std::string("no token ids were given\n") + USAGE);
    const std::string path = arguments[1], out = arguments[2];

    Recording recording;
    running.cb_eval = on_node;
    running.cb_eval_user_data = &recording;
    // One step must be one graph.
    running.n_batch = running.n_ubatch = std::max(running.n_ctx, running.n_seq_max);
    if (!running.kv_unified) running.n_ctx *= running.n_seq_max;
    // Each node is computed alone, so further threads would mostly wait for each other.
    running.n_threads = running.n_threads_batch = 1;
    llama_log_set(log_errors, nullptr);
    ggml_backend_load_all();
    llama_backend_init();
    llama_model *model = llama_model_load_from_file(path.c_str(), loading);
    llama_context *context = model ? llama_init_from_model(model, running) : nullptr;
    if (!context) fail("llama.cpp cannot load " + path);
    const llama_token vocabulary = llama_vocab_n_tokens(llama_model_get_vocab(model));
    for (const Move &move : moves) {
        for (const Tokens &tokens : move.sequences) {
            for (llama_token id : tokens) {
                if (id < 0 || id >= vocabulary) fail(path + " has no token " + std::to_string(id));
            }
        }
    }

    recording.index.open(out + ".jsonl");
    recording.values.open(out + ".bin", std::ios::binary);
    Feeder feeder{context, recording, std::ofstream(out + "-tokens.bin", std::ios::binary), {}};
    feeder.held.resize(running.n_seq_max);
    for (const Move &move : moves) {
        if (move.sequences.empty()) feeder.share(move);
        else feeder.step(move);
        if (!recording.index.flush() || !recording.values.flush() || !feeder.ids.flush()) {
            fail("cannot write " + out + ".jsonl and its values; check the folder and the free space");
        }
    }
    llama_free(context);
    llama_model_free(model);
}
