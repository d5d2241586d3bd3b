// Runs a block's threads as fibers, which give way only at a barrier or where a warp's lanes meet.
//
// Between two barriers the warps run in a shuffled order, and so do a warp's lanes between two meetings. A thread that
// reads what another has yet to write then gets a wrong value, unless a barrier stands between them.
#pragma once

#include "stacks.h"

#include <algorithm>
#include <cstdint>
#include <numeric>
#include <random>
#include <vector>

struct uint3 { uint32_t x, y, z; };

namespace shim {

constexpr uint32_t MOST_THREADS = 1024;

enum State { DONE, READY, AT_WARP_BARRIER, AT_BLOCK_BARRIER };

struct Fiber {
    Stack stack;
    bool exists;
    State state;
    uint32_t meetings, barriers, waits;
};

// All of this is one launch's: the caller holds a lock.
static Fiber fibers[MOST_THREADS];
static Stack scheduler;
static void (*body)(const void*);
static const void* arguments;
static const char* fault;
static uint3 threadIdx, blockIdx, blockDim, gridDim;
static std::minstd_rand random;
// The lane that runs after each, or 32 after the last.
static uint32_t next_lane[32];

// Straight to the warp's next lane if that can run, and otherwise to the scheduler.
static void give_way(State state) {
    const uint32_t thread = threadIdx.x, lane = next_lane[thread % 32], next = thread / 32 * 32 + lane;
    fibers[thread].state = state;
    const bool goes_on = lane < 32 && fibers[next].state == READY;
    if (goes_on) threadIdx.x = next;
    change(fibers[thread].stack, goes_on ? fibers[next].stack : scheduler);
}

static void resume(uint32_t thread) {
    threadIdx.x = thread;
    enter(scheduler, fibers[thread].stack);
}

static void live() {
    for (;;) give_way(DONE), body(arguments);
}

static void create(uint32_t thread) {
    threadIdx.x = thread;
    fibers[thread].exists = true;
    // The sizes differ so that the stacks' tops do not all compete for one set of the processor's cache.
    start(scheduler, fibers[thread].stack, (64 << 10) + 64 * (thread % 64), live);
}

static void shuffle(uint32_t* order, uint32_t count) {
    std::iota(order, order + count, 0);
    for (uint32_t at = count; at > 1; at--) std::swap(order[at - 1], order[random() % at]);
}

// Runs a warp until each lane has ended or reached the block's barrier.
static bool run_warp(Fiber* warp, const uint32_t* lanes) {
    for (;;) {
        uint32_t waiting = 0;
        for (uint32_t turn = 0; turn < 32; turn++) {
            if (warp[lanes[turn]].state == READY) resume(warp - fibers + lanes[turn]);
            waiting += warp[lanes[turn]].state == AT_WARP_BARRIER;
        }
        if (waiting < 32) return waiting == 0;
        for (uint32_t lane = 0; lane < 32; lane++) warp[lane].state = READY;
    }
}

// Returns null, or what went wrong.
static const char* run_block() {
    const uint32_t threads = blockDim.x;
    uint32_t lanes[32], warps[MOST_THREADS / 32];
    for (uint32_t thread = 0; thread < threads; thread++) fibers[thread].meetings = fibers[thread].barriers = fibers[thread].waits = 0;
    for (;;) {
        shuffle(lanes, 32), shuffle(warps, threads / 32);
        for (uint32_t turn = 0; turn < 32; turn++) next_lane[lanes[turn]] = turn < 31 ? lanes[turn + 1] : 32;
        for (uint32_t thread = 0; thread < threads; thread++) fibers[thread].state = READY;
        for (uint32_t turn = 0; turn < threads / 32; turn++) {
            if (!run_warp(fibers + 32 * warps[turn], lanes)) return "only some lanes of a warp reached a shuffle";
        }
        const uint32_t done = std::count_if(fibers, fibers + threads, [](Fiber& f) { return f.state == DONE; });
        if (done > 0) return done == threads ? fault : "only some threads of a block reached a barrier";
    }
}

}  // namespace shim
