// Changing from one stack to another: by Windows' own fibers, or else by jumps.
#pragma once

#ifdef _WIN32

#include <cstddef>

// <windows.h> defines macros with names that the kernels use.
extern "C" {
__declspec(dllimport) void* CreateFiberEx(size_t, size_t, unsigned long, void (*)(void*), void*);
__declspec(dllimport) void* ConvertThreadToFiber(void*);
__declspec(dllimport) void DeleteFiber(void*);
__declspec(dllimport) void SwitchToFiber(void*);
}

namespace shim {

struct Stack { void* fiber; };

static void change(Stack&, Stack& to) { SwitchToFiber(to.fiber); }

// `own` is to stand for the calling thread's stack.
static void enter(Stack& own, Stack& to) {
    static thread_local void* converted = ConvertThreadToFiber(nullptr);
    own.fiber = converted;
    change(own, to);
}

static void start(Stack& own, Stack& made, size_t bytes, void (*run)()) {
    if (made.fiber) DeleteFiber(made.fiber);
    const auto first = [](void* run) { reinterpret_cast<void (*)()>(run)(); };
    made.fiber = CreateFiberEx(bytes, 2 * bytes, 0, first, reinterpret_cast<void*>(run));
    enter(own, made);
}

}  // namespace shim

#else

#define _XOPEN_SOURCE 700
#include <setjmp.h>
#include <ucontext.h>

#include <vector>

// GCC's own pair saves three words and is several times faster than the C library's.
#if defined(__GNUC__) && !defined(__clang__)
#define SAVE(place) __builtin_setjmp(reinterpret_cast<void**>(place))
#define RESTORE(place) __builtin_longjmp(reinterpret_cast<void**>(place), 1)
// A caller must assume that any register and any variable may change.
#define OPAQUE __attribute__((noipa))
#else
#define OPAQUE __attribute__((noinline))
#define SAVE(place) _setjmp(place)
#define RESTORE(place) _longjmp(place, 1)
#endif

namespace shim {

struct Stack {
    std::vector<char> bytes;
    jmp_buf resume;
};

static OPAQUE void jump(jmp_buf place) { RESTORE(place); }

static OPAQUE void change(Stack& from, Stack& to) {
    if (!SAVE(from.resume)) jump(to.resume);
}

static void enter(Stack& own, Stack& to) { change(own, to); }

// `swapcontext` makes a system call, so a context serves only to get onto the new stack.
static OPAQUE void start(Stack& own, Stack& made, size_t bytes, void (*run)()) {
    static ucontext_t context;
    made.bytes.resize(bytes);
    getcontext(&context);
    context.uc_stack.ss_sp = made.bytes.data(), context.uc_stack.ss_size = bytes;
    makecontext(&context, run, 0);
    if (!SAVE(own.resume)) setcontext(&context);
}

}  // namespace shim

#endif
