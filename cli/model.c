#include "model.h"
#include "console.h"

/* One seed throughout, so that a kernel and its reference get the same weights. */
enum { DUMMY_SEED = 1 };

bool force_architecture(moe_device *gpu, const char *architecture) {
    const moe_device real = *gpu;
    TRY(succeeded(moe_device_query(architecture, gpu)));
    if (gpu->shared_memory > real.shared_memory)
        return FAIL("%s has %d bytes of shared memory, and %s only %d", architecture,
                    gpu->shared_memory, real.name, real.shared_memory);
    gpu->index = real.index;
    gpu->multiprocessors = real.multiprocessors;
    (void)snprintf(gpu->name, sizeof gpu->name, "%.80s as %.8s", real.name, architecture);
    return true;
}

static bool find_device(moe_device *device, const options *o) {
    *device = (moe_device)MOE_DEVICE_INIT;
    if (!options_force_arch(o))
        return succeeded(moe_device_query(o->arch ? o->arch : o->device, device));
    return succeeded(moe_device_query(o->device, device)) && force_architecture(device, o->arch);
}

static bool apply_flags(model *m, const options *o) {
    moe_desc *desc = &m->desc;
    if (o->dtype)
        desc->dtype = (moe_dtype)o->dtype;
    if (o->quantization)
        TRY(succeeded(moe_desc_quantize(desc, o->quantization)));
    if (o->backend && snprintf(desc->backend, sizeof desc->backend, "%s", o->backend) >=
                          (int)sizeof desc->backend)
        return FAIL("unknown back end '%s'; `moekit explain` lists the kernels", o->backend);
    desc->tp_size = o->expert_parallel ? 1 : o->ranks;
    desc->ep_size = o->expert_parallel ? o->ranks : 1;
    desc->activation_precision = o->precision;
    desc->batch_invariant = o->batch_invariant;
    return succeeded(moe_desc_normalize(desc)) && find_device(&m->device, o);
}

bool model_open(model *m, const options *o) {
    *m = (model){.index = o->layer, .dummy = o->dummy, .desc = MOE_DESC_INIT};
    return succeeded(moe_checkpoint_open(o->model, &m->checkpoint)) &&
           succeeded(moe_checkpoint_describe(m->checkpoint, &m->index, &m->desc)) &&
           apply_flags(m, o);
}

void model_close(model *m) {
    if (m->checkpoint)
        moe_checkpoint_close(m->checkpoint);
    m->checkpoint = NULL;
}

bool model_from_desc(model *m, const moe_desc *desc, const options *o) {
    *m = (model){.dummy = true, .desc = *desc};
    return apply_flags(m, o);
}

model model_on_rank(const model *m, int32_t rank) {
    model shard = *m;
    shard.desc.tp_rank = rank % m->desc.tp_size;
    shard.desc.ep_rank = rank / m->desc.tp_size;
    return shard;
}

model model_on_kernel(const model *m, const char *name) {
    model named = *m;
    (void)snprintf(named.desc.backend, sizeof named.desc.backend, "%s", name);
    return named;
}

model model_on_reference(const model *m, int32_t precision) {
    model reference = model_on_kernel(m, REFERENCE_KERNEL);
    /* The description is in normal form, so the router's and the scales' types stay as they are. */
    reference.desc.dtype = MOE_F32;
    reference.desc.activation_precision = precision;
    (void)moe_device_query("cpu", &reference.device);
    return reference;
}

bool model_selection(const model *m, moe_verdict *verdict) {
    *verdict = (moe_verdict)MOE_VERDICT_INIT;
    for (int32_t i = 0; !verdict->selected; i++)
        TRY(succeeded(moe_explain(&m->desc, &m->device, i, verdict)));
    return true;
}

bool model_check_entry(const model *m, moe_entry entry) {
    if (entry != MOE_FROM_HIDDEN || !m->desc.external_router)
        return true;
    return FAIL("layer %d cannot run from hidden states alone: its routing needs other inputs; the "
                "library's logits and ids entries serve it",
                m->index);
}

bool model_load(const model *m, void *stream, moe_layer **layer) {
    *layer = NULL;
    TRY(succeeded(moe_layer_create(&m->desc, &m->device, NULL, 0, layer)));
    if (succeeded(m->dummy ? moe_layer_load_dummy(*layer, DUMMY_SEED, stream)
                           : moe_layer_load(*layer, m->checkpoint, m->index, stream)))
        return true;
    moe_layer_destroy(*layer);
    *layer = NULL;
    return false;
}
