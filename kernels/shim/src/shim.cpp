// Runs a launch of the kernels' own source on the host, its blocks one after another in a shuffled order.
//
// That checks arithmetic and indexing, and reports a launch beyond a GPU's limits, a misaligned load, and a barrier or
// shuffle that some thread never reaches. It says nothing of speed.

#include "intrinsics.h"

#include <map>
#include <string>

namespace shim {

struct Kernel {
    void (*body)(const void*);
    uint32_t most_threads;
    size_t argument_bytes;
};

static std::map<std::string, Kernel> kernels;

}  // namespace shim

#define KERNEL(name, threads, blocks, Arguments)                                                                  \
    static void name(const Arguments& p);                                                                         \
    static const shim::Kernel name##_entry = shim::kernels[#name] = {                                             \
        [](const void* p) { name(*static_cast<const Arguments*>(p)); }, threads, sizeof(Arguments)};             \
    static void name(const Arguments& p)

#include "kernels.cu"

// As `src/lib.rs` declares it.
struct Request {
    const char* name;
    const void* arguments;
    size_t argument_bytes;
    u32 grid[3], threads, shared_bytes, seed, removed_barrier, removed_wait;
};

// Returns null, or what went wrong.
extern "C" const char* tare_shim_launch(const Request& request) {
    const auto found = shim::kernels.find(request.name);
    if (found == shim::kernels.end() || found->second.argument_bytes != request.argument_bytes) {
        return "no kernel has this name and size of arguments";
    } else if (request.threads == 0 || request.threads % WARP || request.threads > found->second.most_threads) {
        return "a block is not whole warps within the kernel's bound";
    } else if (request.shared_bytes > shim::MOST_LAUNCH_SHARED_BYTES) {
        return "not every GPU has that much shared memory";
    }
    shim::body = found->second.body, shim::arguments = request.arguments, shim::fault = nullptr;
    shim::removed_barrier = request.removed_barrier, shim::removed_wait = request.removed_wait, shim::has_waited = false;
    shim::random.seed(request.seed + 1);
    blockDim = {request.threads, 1, 1}, gridDim = {request.grid[0], request.grid[1], request.grid[2]};

    // A fiber that a fault left waiting starts afresh.
    for (u32 thread = 0; thread < request.threads; thread++) {
        if (!shim::fibers[thread].exists || shim::fibers[thread].state != shim::DONE) shim::create(thread);
    }
    std::vector<u32> blocks(size_t(gridDim.x) * gridDim.y * gridDim.z);
    shim::shuffle(blocks.data(), blocks.size());
    u16* const shared_end = shim::launch_shared + request.shared_bytes / 2;
    constexpr u16 NOT_A_NUMBER = 0xffff;
    for (const u32 block : blocks) {
        blockIdx = {block % gridDim.x, block / gridDim.x % gridDim.y, block / gridDim.x / gridDim.y};
        std::fill(shim::launch_shared, shared_end + UNIT, NOT_A_NUMBER);
        for (u32 thread = 0; thread < request.threads; thread++) shim::copies[thread].clear();
        if (const char* fault = shim::run_block()) return fault;
        if (*shared_end != NOT_A_NUMBER) return "a kernel wrote past its shared memory";
    }
    // The launch after this one could then overtake the one before it.
    return shim::has_waited ? nullptr : "no thread waited for its inputs";
}

extern "C" size_t tare_shim_argument_bytes(const char* name) { return shim::kernels.at(name).argument_bytes; }
