// Thin wrappers for the PTX that every architecture from sm80 on has, or can do without.
// Shared memory is addressed by 32-bit offsets throughout.
#pragma once

#include <cstdint>

#define MOE_DEVICE __device__ __forceinline__

namespace moe {

constexpr unsigned all_lanes = 0xffffffffU;

MOE_DEVICE int lane_id() {
    return threadIdx.x % 32;
}

// Tells the compiler that a value is the same across the warp, so it can use uniform registers.
template <class T>
MOE_DEVICE T uniform(T value) {
    return __shfl_sync(all_lanes, value, 0);
}

// Keeps a value in a register. The compiler would rather recompute it, from a slow special one.
MOE_DEVICE uint32_t opaque(uint32_t value) {
    return __shfl_sync(all_lanes, value, lane_id());
}

// Has the compiler lay the branch that this guards out of line.
MOE_DEVICE bool seldom(bool condition) {
    return __builtin_expect(condition, false);
}

// For a whole warp to call together.
MOE_DEVICE int warp_id() {
    return uniform(threadIdx.x / 32);
}

MOE_DEVICE uint32_t shared_address(const void *pointer) {
    return static_cast<uint32_t>(__cvta_generic_to_shared(pointer));
}

// Within each four lanes, word i of lane j changes places with word j of lane i.
MOE_DEVICE void transpose_in_quad(uint32_t *words) {
#pragma unroll
    for (int i = 0; i < 4; i++) {
        const int bit = 1 + i / 2, low = i % 2 * (3 - bit);
        const bool upper = lane_id() & bit;
        const uint32_t got = __shfl_xor_sync(all_lanes, upper ? words[low] : words[low + bit], bit);
        words[low] = upper ? got : words[low];
        words[low + bit] = upper ? words[low + bit] : got;
    }
}

// True in one lane of the warp, which calls it together.
MOE_DEVICE bool elected() {
#if __CUDA_ARCH__ >= 900
    uint32_t chosen;
    asm volatile("{ .reg .pred p; elect.sync _|p, 0xffffffff; selp.b32 %0, 1, 0, p; }"
                 : "=r"(chosen));
    return chosen;
#else
    return lane_id() == 0;
#endif
}

// ---- Programmatic dependent launch ----

// Returns once the kernel before this one has finished. Nothing that it may write, or still read,
// is touched before this.
MOE_DEVICE void pdl_wait() {
#if __CUDA_ARCH__ >= 900
    asm volatile("griddepcontrol.wait;" ::: "memory");
#endif
}

MOE_DEVICE void pdl_launch_dependents() {
#if __CUDA_ARCH__ >= 900
    asm volatile("griddepcontrol.launch_dependents;" ::: "memory");
#endif
}

// Stands in for pdl_wait in a kernel that needs only what its predecessor waited for before it let
// this one start. Those results are in L2 by then, but nothing has yet made this multiprocessor
// drop older copies from its L1.
MOE_DEVICE void acquire_earlier_results() {
    asm volatile("fence.acq_rel.gpu;" ::: "memory");
}

// ---- Barriers ----

MOE_DEVICE void barrier_init(uint32_t barrier, uint32_t count) {
    asm volatile("mbarrier.init.shared.b64 [%0], %1;" ::"r"(barrier), "r"(count) : "memory");
}

MOE_DEVICE void barrier_arrive(uint32_t barrier) {
    asm volatile("{ .reg .b64 state; mbarrier.arrive.shared.b64 state, [%0]; }" ::"r"(barrier)
                 : "memory");
}

// compute-sanitizer's racecheck does not follow a warp's accesses through one lane's arrival, so a
// build for it has every lane arrive.
#ifdef MOE_RACECHECK
constexpr int warp_arrivals = 32;
#else
constexpr int warp_arrivals = 1;
#endif

// The warp's arrivals, after all its lanes' earlier accesses.
MOE_DEVICE void barrier_arrive_warp(uint32_t barrier) {
    __syncwarp();
    if (warp_arrivals > 1 || elected())
        barrier_arrive(barrier);
}

// The same with no branch. One at the end of a loop has ptxas take the loop for divergent, and keep
// the ring out of uniform registers. tests/python/test_machine_code.py watches for that.
MOE_DEVICE void barrier_arrive_in_loop(uint32_t barrier) {
    __syncwarp();
    asm volatile("{ .reg .pred p; .reg .b64 state; setp.ne.b32 p, %1, 0;\n"
                 "@p mbarrier.arrive.shared.b64 state, [%0]; }" ::"r"(barrier),
                 "r"(uint32_t{warp_arrivals > 1 || elected()})
                 : "memory");
}

// Waits until the phase with this parity is over. On a new barrier, parity 1 is.
MOE_DEVICE void barrier_wait(uint32_t barrier, uint32_t parity) {
    asm volatile("{ .reg .pred over;\n"
                 "again:\n"
#if __CUDA_ARCH__ >= 900
                 "mbarrier.try_wait.parity.shared.b64 over, [%0], %1;\n"
#else
                 "mbarrier.test_wait.parity.shared.b64 over, [%0], %1;\n"
                 "@!over nanosleep.u32 20;\n"
#endif
                 "@!over bra again; }" ::"r"(barrier),
                 "r"(parity)
                 : "memory");
}

// As barrier_wait, for waits that are often long, where polling would take issue slots and power.
MOE_DEVICE void barrier_sleep(uint32_t barrier, uint32_t parity) {
#if __CUDA_ARCH__ >= 900
    asm volatile("{ .reg .pred over;\n"
                 "again:\n"
                 "mbarrier.try_wait.parity.shared.b64 over, [%0], %1, 100000;\n"
                 "@!over bra again; }" ::"r"(barrier),
                 "r"(parity)
                 : "memory");
#else
    barrier_wait(barrier, parity);
#endif
}

template <int Id, int Threads>
MOE_DEVICE void sync_threads() {
    asm volatile("bar.sync %0, %1;" ::"n"(Id), "n"(Threads) : "memory");
}

template <int Id, int Threads>
MOE_DEVICE void arrive_threads() {
    asm volatile("bar.arrive %0, %1;" ::"n"(Id), "n"(Threads) : "memory");
}

// ---- Counters in global memory ----

MOE_DEVICE void add_release(uint32_t *counter, uint32_t value) {
    asm volatile("red.release.gpu.global.add.u32 [%0], %1;" ::"l"(counter), "r"(value) : "memory");
}

MOE_DEVICE uint32_t add_acquire_release(uint32_t *counter, uint32_t value) {
    uint32_t old;
    asm volatile("atom.acq_rel.gpu.global.add.u32 %0, [%1], %2;"
                 : "=r"(old)
                 : "l"(counter), "r"(value)
                 : "memory");
    return old;
}

// Written as PTX because the compiler's own atomicAdd waits for the result at once, to share it.
MOE_DEVICE uint32_t take_ticket(uint32_t *counter) {
    uint32_t old;
    asm volatile("atom.relaxed.gpu.global.inc.u32 %0, [%1], 0xffffffff;"
                 : "=r"(old)
                 : "l"(counter)
                 : "memory");
    return old;
}

// Counters go wrong only when calls that overlap share a context or a workspace. The launch then
// fails, rather than hanging or writing outside its buffers.
MOE_DEVICE void trap_unless(bool consistent) {
    if (!consistent)
        __trap();
}

// Several seconds of trips to L2, where a real wait lasts one task. Waits count trips and not time,
// which also passes while another process has the GPU.
constexpr uint32_t most_polls = 1 << 24;

MOE_DEVICE uint32_t load_acquire(const uint32_t *counter) {
    uint32_t seen;
    asm volatile("ld.acquire.gpu.global.u32 %0, [%1];" : "=r"(seen) : "l"(counter) : "memory");
    return seen;
}

MOE_DEVICE uint32_t poll_count(const uint32_t *counter, uint32_t count) {
    uint32_t seen, polls_left = most_polls;
    do
        seen = load_acquire(counter);
    while (seen < count && --polls_left);
    return seen;
}

MOE_DEVICE void wait_for_count(const uint32_t *counter, uint32_t count) {
    trap_unless(poll_count(counter, count) == count);
}

MOE_DEVICE void wait_for_at_least(const uint32_t *counter, uint32_t count) {
    trap_unless(poll_count(counter, count) >= count);
}

// ---- Vectors that other blocks poll ----

// As one 128-bit access, a vector is seen whole or not at all.
MOE_DEVICE void store_whole(float4 *to, float4 v) {
    asm volatile("{ .reg .b64 low, high; .reg .b128 all;\n"
                 "mov.b64 low, {%1, %2}; mov.b64 high, {%3, %4}; mov.b128 all, {low, high};\n"
                 "st.relaxed.gpu.global.b128 [%0], all; }" ::"l"(to),
                 "f"(v.x), "f"(v.y), "f"(v.z), "f"(v.w)
                 : "memory");
}

MOE_DEVICE float4 load_whole(const float4 *from) {
    float4 v;
    asm volatile("{ .reg .b64 low, high; .reg .b128 all;\n"
                 "ld.relaxed.gpu.global.b128 all, [%4];\n"
                 "mov.b128 {low, high}, all; mov.b64 {%0, %1}, low; mov.b64 {%2, %3}, high; }"
                 : "=f"(v.x), "=f"(v.y), "=f"(v.z), "=f"(v.w)
                 : "l"(from)
                 : "memory");
    return v;
}

// ---- Asynchronous copies by threads ----

MOE_DEVICE void copy_16(uint32_t to, const void *from) {
    asm volatile("cp.async.cg.shared.global [%0], [%1], 16;" ::"r"(to), "l"(from) : "memory");
}

// Copies `bytes`, up to 16, and fills the rest of 16 with zeros. L2 fetches the next step's too.
MOE_DEVICE void gather_16(uint32_t to, const void *from, uint32_t bytes) {
    asm volatile("cp.async.cg.shared.global.L2::256B [%0], [%1], 16, %2;" ::"r"(to), "l"(from),
                 "r"(bytes)
                 : "memory");
}

MOE_DEVICE void copy_8(uint32_t to, const void *from) {
    asm volatile("cp.async.ca.shared.global [%0], [%1], 8;" ::"r"(to), "l"(from) : "memory");
}

MOE_DEVICE void copy_4(uint32_t to, const void *from) {
    asm volatile("cp.async.ca.shared.global [%0], [%1], 4;" ::"r"(to), "l"(from) : "memory");
}

// This thread arrives once its copies so far have landed.
MOE_DEVICE void barrier_arrive_after_copies(uint32_t barrier) {
    asm volatile("cp.async.mbarrier.arrive.noinc.shared.b64 [%0];" ::"r"(barrier) : "memory");
}

// Makes this thread's copies since the last call a group.
MOE_DEVICE void commit_group() {
    asm volatile("cp.async.commit_group;" ::: "memory");
}

template <int Pending>
MOE_DEVICE void wait_for_groups() {
    asm volatile("cp.async.wait_group %0;" ::"n"(Pending) : "memory");
}

MOE_DEVICE void wait_for_copies() {
    asm volatile("cp.async.wait_all;" ::: "memory");
}

// Lets L2 forget an aligned line of 128 bytes, whose contents become undefined.
MOE_DEVICE void discard_line(const void *line) {
    asm volatile("discard.global.L2 [%0], 128;" ::"l"(line) : "memory");
}

// Safe before pdl_wait, since L2 is coherent.
MOE_DEVICE void prefetch_line(const void *address) {
    asm volatile("prefetch.global.L2 [%0];" ::"l"(address));
}

MOE_DEVICE void prefetch_to_l1(const void *address) {
    asm volatile("prefetch.global.L1 [%0];" ::"l"(address));
}

// Predicated, where the compiler would branch around each.
MOE_DEVICE void store_global_if(bool wanted, void *to, uint32_t value) {
    asm volatile("{ .reg .pred p; setp.ne.u32 p, %0, 0; @p st.global.b32 [%1], %2; }" ::"r"(
                     uint32_t{wanted}),
                 "l"(to), "r"(value));
}

MOE_DEVICE void store_global_if(bool wanted, void *to, uint16_t value) {
    asm volatile("{ .reg .pred p; setp.ne.u32 p, %0, 0; @p st.global.b16 [%1], %2; }" ::"r"(
                     uint32_t{wanted}),
                 "l"(to), "h"(value));
}

// ---- Shared memory ----

MOE_DEVICE uint32_t load_shared_1(uint32_t address) {
    uint32_t v;
    asm volatile("ld.shared.b32 %0, [%1];" : "=r"(v) : "r"(address) : "memory");
    return v;
}

MOE_DEVICE uint2 load_shared_2(uint32_t address) {
    uint2 v;
    asm volatile("ld.shared.v2.b32 {%0, %1}, [%2];"
                 : "=r"(v.x), "=r"(v.y)
                 : "r"(address)
                 : "memory");
    return v;
}

MOE_DEVICE uint4 load_shared_4(uint32_t address) {
    uint4 v;
    asm volatile("ld.shared.v4.b32 {%0, %1, %2, %3}, [%4];"
                 : "=r"(v.x), "=r"(v.y), "=r"(v.z), "=r"(v.w)
                 : "r"(address)
                 : "memory");
    return v;
}

MOE_DEVICE void load_shared_floats(uint32_t address, float (&values)[4]) {
    const uint4 v = load_shared_4(address);
    values[0] = __uint_as_float(v.x), values[1] = __uint_as_float(v.y);
    values[2] = __uint_as_float(v.z), values[3] = __uint_as_float(v.w);
}

MOE_DEVICE void store_shared(uint32_t address, uint32_t value) {
    asm volatile("st.shared.b32 [%0], %1;" ::"r"(address), "r"(value) : "memory");
}

MOE_DEVICE void store_shared(uint32_t address, const uint32_t (&words)[1]) {
    store_shared(address, words[0]);
}

MOE_DEVICE void store_shared(uint32_t address, const uint32_t (&words)[4]) {
    asm volatile("st.shared.v4.b32 [%0], {%1, %2, %3, %4};" ::"r"(address), "r"(words[0]),
                 "r"(words[1]), "r"(words[2]), "r"(words[3])
                 : "memory");
}

// ---- Arithmetic ----

// (value & mask) | rest, in one instruction.
MOE_DEVICE uint32_t mask_or(uint32_t value, uint32_t mask, uint32_t rest) {
    uint32_t result;
    asm("lop3.b32 %0, %1, %2, %3, 0xea;" : "=r"(result) : "r"(value), "r"(mask), "r"(rest));
    return result;
}

// Byte i is the one of `low` and `high` that nibble i of `selectors` names. Unlike __byte_perm,
// this does not clear the nibbles' top bits, so they must be clear.
MOE_DEVICE uint32_t permute_bytes(uint32_t low, uint32_t high, uint32_t selectors) {
    uint32_t result;
    asm("prmt.b32 %0, %1, %2, %3;" : "=r"(result) : "r"(low), "r"(high), "r"(selectors));
    return result;
}

// Within one unit in the last place, for a normal number.
MOE_DEVICE float fast_reciprocal(float x) {
    asm("rcp.approx.ftz.f32 %0, %0;" : "+f"(x));
    return x;
}

MOE_DEVICE float fast_tanh(float x) {
    asm("tanh.approx.f32 %0, %0;" : "+f"(x));
    return x;
}

// Unlike fminf and fmaxf, these pass a NaN on.
MOE_DEVICE float at_most(float x, float limit) {
    asm("min.NaN.f32 %0, %0, %1;" : "+f"(x) : "f"(limit));
    return x;
}

MOE_DEVICE float at_least(float x, float limit) {
    asm("max.NaN.f32 %0, %0, %1;" : "+f"(x) : "f"(limit));
    return x;
}

} // namespace moe
