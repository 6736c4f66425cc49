/* Runs a small layer with random weights on the CPU.
 *
 *     cc forward.c $(pkg-config --cflags --libs moekit) && ./a.out */
#include <moekit.h>

#include <stdio.h>
#include <stdlib.h>

enum { TOKENS = 4, HIDDEN = 64, TOP_K = 2 };

static void check(moe_status status) {
    if (status == MOE_OK)
        return;
    (void)fprintf(stderr, "%s\n", moe_last_error());
    exit(EXIT_FAILURE);
}

int main(void) {
    /* For a real model, moe_checkpoint_describe fills this in and moe_layer_load sets the weights.
     */
    moe_desc desc = MOE_DESC_INIT;
    desc.hidden_size = HIDDEN;
    desc.intermediate_size = 128;
    desc.num_experts = 8;
    desc.top_k = TOP_K;
    desc.renormalize = true;
    desc.dtype = MOE_F32;

    moe_device device = MOE_DEVICE_INIT;
    moe_layer *layer = NULL;
    moe_context *context = NULL;
    check(moe_device_query("cpu", &device));
    check(moe_layer_create(&desc, &device, NULL, 0, &layer));
    check(moe_layer_load_dummy(layer, 1, NULL));
    check(moe_context_create(&device, &context));

    float hidden[TOKENS][HIDDEN], output[TOKENS][HIDDEN];
    int32_t experts[TOKENS][TOP_K];
    for (int t = 0; t < TOKENS; t++)
        for (int i = 0; i < HIDDEN; i++)
            hidden[t][i] = (float)((t + 1) * i % 7 - 3) / 2.0f;

    moe_call call = MOE_CALL_INIT;
    call.tokens = TOKENS;
    call.hidden = hidden;
    call.output = output;
    call.ids_out = experts[0];
    call.context = context;
    call.workspace_size = moe_workspace_size(layer, TOKENS);
    call.workspace = malloc(call.workspace_size);
    check(moe_forward(layer, &call));

    printf("%s sent the first token to experts %d and %d; its output begins %.4f %.4f\n",
           moe_layer_kernel(layer, MOE_FROM_HIDDEN, TOKENS), experts[0][0], experts[0][1],
           output[0][0], output[0][1]);

    free(call.workspace);
    moe_context_destroy(context);
    moe_layer_destroy(layer);
    return 0;
}
