// Times llama.cpp on one model: a prompt pass, then decoding steps for several sequences at once.
// Usage: llama_peer MODEL THREADS PROMPT_TOKENS STEPS ROWS...   Prints JSON, in seconds a token and a step.

#include <chrono>
#include <cstdio>
#include <cstdlib>

#include "llama.h"

// Decodes `tokens` tokens for each of `rows` sequences, from position `first`, and returns the seconds.
static double decode(llama_context *context, int rows, int first, int tokens) {
    llama_batch batch = llama_batch_init(rows * tokens, 0, 1);
    batch.n_tokens = rows * tokens;
    for (int i = 0; i < batch.n_tokens; i++) {
        batch.token[i] = i;
        batch.pos[i] = first + i % tokens;
        batch.n_seq_id[i] = 1;
        batch.seq_id[i][0] = i / tokens;
        batch.logits[i] = i % tokens == tokens - 1;
    }
    auto start = std::chrono::steady_clock::now();
    if (llama_decode(context, batch) != 0) std::exit(1);
    llama_synchronize(context);
    std::chrono::duration<double> seconds = std::chrono::steady_clock::now() - start;
    llama_batch_free(batch);
    return seconds.count();
}

int main(int argc, char **argv) {
    if (argc < 6) return 2;
    int threads = std::atoi(argv[2]), prompt = std::atoi(argv[3]), steps = std::atoi(argv[4]);
    llama_backend_init();
    llama_model *model = llama_model_load_from_file(argv[1], llama_model_default_params());
    if (!model) return 1;
    llama_context_params options = llama_context_default_params();
    options.n_ctx = 2048;
    options.n_seq_max = 8;
    options.n_threads = options.n_threads_batch = threads;
    llama_context *context = llama_init_from_model(model, options);
    if (!context) return 1;

    // The first pass pages the weights in.
    decode(context, 1, 0, 2);
    std::printf("{\"prompt\": %f", decode(context, 1, 2, prompt) / prompt);
    for (int index = 5; index < argc; index++) {
        int rows = std::atoi(argv[index]);
        llama_memory_clear(llama_get_memory(context), true);
        decode(context, rows, 0, 1);
        double seconds = 0;
        for (int step = 1; step <= steps; step++) seconds += decode(context, rows, step, 1);
        std::printf(", \"%d\": %f", rows, seconds / steps);
    }
    std::printf("}\n");
}
