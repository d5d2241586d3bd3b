// Times llama.cpp (or, with -DIK, ik_llama.cpp) on a GGUF file, or writes its logits.
// `install` builds it.
//
//     llama MODEL.gguf -p N -n N -d N -t N -r N --kv TYPE --repack 0|1    as `tare bench --json`
//     llama MODEL.gguf --tokens F --logits OUT                           as `tare logits`
//
// ik has its fast attention for heads of 128 and 256 only, and gives wrong logits for some models in Q4_1 and Q5_1.
#include "llama.h"

#include <sys/resource.h>

#include <algorithm>
#include <chrono>
#include <cstdio>
#include <cstdlib>
#include <fstream>
#include <map>
#include <random>
#include <string>
#include <vector>

using Tokens = std::vector<llama_token>;
constexpr int CHUNK = 512;

[[noreturn]] static void fail(const std::string &why) {
    fprintf(stderr, "peer: %s\n", why.c_str());
    exit(1);
}

static double now() {
    return std::chrono::duration<double>(std::chrono::steady_clock::now().time_since_epoch()).count();
}

static double median(std::vector<double> values) {
    std::sort(values.begin(), values.end());
    return values.empty() ? 0 : values[values.size() / 2];
}

static ggml_type cache_type(const std::string &name) {
    if (name == "f32") return GGML_TYPE_F32;
    if (name == "f16") return GGML_TYPE_F16;
    if (name == "q8_0") return GGML_TYPE_Q8_0;
    if (name == "q5_0") return GGML_TYPE_Q5_0;
    if (name == "q4_0") return GGML_TYPE_Q4_0;
    fail("unknown cache type " + name);
}

static void truncate_cache(llama_context *ctx, int length) {
#ifdef IK
    llama_kv_cache_seq_rm(ctx, 0, length, -1);
#else
    llama_memory_seq_rm(llama_get_memory(ctx), 0, length, -1);
#endif
}

// Feeds tokens at positions start.., `step` a call. With `sink`, appends every position's logits.
static void feed(llama_context *ctx, const Tokens &tokens, int start, int step, FILE *sink = nullptr, int vocab = 0) {
    llama_batch batch = llama_batch_init(step, 0, 1);
    for (size_t at = 0; at < tokens.size(); at += step) {
        batch.n_tokens = std::min<size_t>(step, tokens.size() - at);
        for (int i = 0; i < batch.n_tokens; i++) {
            batch.token[i] = tokens[at + i];
            batch.pos[i] = start + at + i;
            batch.n_seq_id[i] = 1;
            batch.seq_id[i][0] = 0;
            batch.logits[i] = sink || i == batch.n_tokens - 1;
        }
        if (llama_decode(ctx, batch) != 0) fail("decode failed");
        llama_synchronize(ctx);
        for (int i = 0; sink && i < batch.n_tokens; i++) fwrite(llama_get_logits_ith(ctx, i), 4, vocab, sink);
    }
    llama_batch_free(batch);
}

int main(int argc, char **argv) {
    std::map<std::string, std::string> flag = {
        {"-t", "2"}, {"-p", "512"}, {"-n", "64"}, {"-d", "0"}, {"-r", "3"}, {"--kv", "f16"}, {"--fa", "1"},
        {"--repack", "1"}, {"--ctx", "0"}, {"--tokens", ""}, {"--logits", ""}, {"--verbose", "0"}};
    if (argc < 2 || argc % 2) fail("usage: peer MODEL.gguf [FLAG VALUE]...");
    for (int i = 2; i < argc; i += 2) {
        if (!flag.count(argv[i])) fail(std::string("unknown flag ") + argv[i]);
        flag[argv[i]] = argv[i + 1];
    }
    auto number = [&](const char *name) { return std::stoi(flag[name]); };
    const int prompt = number("-p"), generate = number("-n"), depth = number("-d");

    Tokens given;
    std::ifstream file(flag["--tokens"]);
    for (llama_token id; file >> id;) given.push_back(id);

    if (!number("--verbose")) llama_log_set([](ggml_log_level, const char *, void *) {}, nullptr);
    const double started = now();
    llama_backend_init();
    auto model_params = llama_model_default_params();
    auto params = llama_context_default_params();
    model_params.n_gpu_layers = 0;
    params.n_ctx = std::max({number("--ctx"), depth + std::max(prompt, generate), (int)given.size(), CHUNK});
    params.n_batch = params.n_ubatch = CHUNK;
    params.n_threads = params.n_threads_batch = number("-t");
    params.type_k = params.type_v = cache_type(flag["--kv"]);
#ifdef IK
    model_params.repack_tensors = number("--repack");
    model_params.use_mmap = !number("--repack");
    params.flash_attn = number("--fa");
    params.k_cache_hadamard = params.v_cache_hadamard = flag["--kv"] == "q4_0";
#else
    model_params.use_extra_bufts = number("--repack");
    params.flash_attn_type = number("--fa") ? LLAMA_FLASH_ATTN_TYPE_ENABLED : LLAMA_FLASH_ATTN_TYPE_DISABLED;
#endif
    llama_model *model = llama_model_load_from_file(argv[1], model_params);
    if (!model) fail("cannot load the model; try --verbose 1");
    llama_context *ctx = llama_init_from_model(model, params);
    if (!ctx) fail("cannot make a context; try --verbose 1");
    const int vocab = llama_vocab_n_tokens(llama_model_get_vocab(model));

    if (!flag["--logits"].empty()) {
        FILE *sink = fopen(flag["--logits"].c_str(), "wb");
        if (!sink || given.empty()) fail("--logits needs a writable path and --tokens FILE");
        feed(ctx, given, 0, CHUNK, sink, vocab);
        return fclose(sink) != 0;
    }

    std::mt19937 random(1);
    auto draw = [&](int count) {
        Tokens tokens(count);
        for (auto &token : tokens) token = random() % vocab;
        return tokens;
    };
    feed(ctx, draw(1), 0, 1);
    const double first_token = now() - started;
    truncate_cache(ctx, 0);
    feed(ctx, draw(depth ? depth : 64), 0, CHUNK);

    auto rate = [&](int count, int step) {
        std::vector<double> rates;
        for (int run = 0; count && run < number("-r"); run++) {
            truncate_cache(ctx, depth);
            const Tokens tokens = draw(count);
            const double begun = now();
            feed(ctx, tokens, depth, step);
            rates.push_back(count / (now() - begun));
        }
        return median(rates);
    };
    const double prefill = rate(prompt, CHUNK), decode = rate(generate, 1);
    rusage usage;
    getrusage(RUSAGE_SELF, &usage);
    printf("{\"prefill_tokens_per_s\": %.2f, \"decode_tokens_per_s\": %.2f, \"first_token_s\": %.2f, "
           "\"peak_rss_bytes\": %ld}\n", prefill, decode, first_token, usage.ru_maxrss * 1024);
}
