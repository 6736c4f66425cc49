/* A call whose launch is refused, at any stage, leaves its context fit for the next. The linker
 * sends the library's launches through this file. */
#include "support/batch.h"
#include "support/rig.h"

static int launches_until_refusal = -1;

#ifdef MOEKIT_HAS_CUDA
enum { LAUNCH_OUT_OF_RESOURCES = 701 };

/* NOLINTBEGIN(bugprone-reserved-identifier): the linker's names */
int __real_cudaLaunchKernelExC(const void *config, const void *kernel, void **arguments);
int __wrap_cudaLaunchKernelExC(const void *config, const void *kernel, void **arguments);

int __wrap_cudaLaunchKernelExC(const void *config, const void *kernel, void **arguments) {
    if (launches_until_refusal >= 0 && launches_until_refusal-- == 0)
        return LAUNCH_OUT_OF_RESOURCES;
    return __real_cudaLaunchKernelExC(config, kernel, arguments);
}
/* NOLINTEND(bugprone-reserved-identifier) */
#endif

static void refuse_each_launch(pool *p, const moe_layer *layer, int64_t tokens) {
    batch b = batch_create(p, (trial){.tokens = tokens});
    int nth = 0;
    for (; rig_load(main_rig(), layer, &b.call); nth++) {
        step("T%d, launch %d", (int)tokens, nth);
        launches_until_refusal = nth;
        const moe_status status = moe_forward(layer, &main_rig()->call);
        const bool reached = launches_until_refusal < 0;
        launches_until_refusal = -1;
        if (!reached) {
            EXPECT(status == MOE_OK && (nth > 0 || !on_gpu()), "no launch was refused");
            rig_collect(main_rig(), &b.call);
            break;
        }
        EXPECT(status == MOE_DEVICE_ERROR && strstr(moe_last_error(), "launch a kernel"),
               "status %d, not a refused launch", status);
        succeeded(suite_memory()->wait(main_rig()->stream));
        run_batch(p, layer, &b);
    }
    check_batch(p, layer, &b);
    batch_destroy(&b);
}

static void the_next_call_is_right(void) {
    moe_desc desc = plain_layer(128, 128, 8, 2);
    desc.shared_intermediate_size = 64;
    pool p = pool_create(&desc, 0);
    for (walk w = walk_over("", &desc); walk_next_loaded(&w);)
        refuse_each_launch(&p, w.layer, w.monolithic ? 3 : 40);
    pool_destroy(&p);
}

int main(int argc, char **argv) {
    static const suite_test tests[] = {SUITE_TEST(the_next_call_is_right)};
    return suite_main(argc, argv, tests, MOE_COUNT(tests));
}
