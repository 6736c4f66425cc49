/* moekit: the parts that are not frozen. SPDX-License-Identifier: Apache-2.0
 *
 * Anything in this header may change or go away in any release. */
#ifndef MOEKIT_EXPERIMENTAL_H
#define MOEKIT_EXPERIMENTAL_H

#include "moekit.h"

#ifdef __cplusplus
extern "C" {
#endif

/* ---- Reading safetensors files ---- */

#define MOE_MAX_RANK 8

typedef struct moe_tensorfile moe_tensorfile;

/* Its pointers are valid until the file is closed. */
typedef struct moe_tensor {
    const char *dtype; /* as the file spells it: "BF16", "F8_E4M3", ... */
    int32_t rank;
    int64_t shape[MOE_MAX_RANK];
    const void *data; /* read-only, and not always aligned */
    size_t bytes;
} moe_tensor;

/* Maps the file and checks every tensor's type, shape and offsets. The file must not shrink while
 * it is open. */
MOE_API moe_status moe_tensorfile_open(const char *path, moe_tensorfile **file);

/* MOE_BAD_FILE if the file has no tensor of this name. */
MOE_API moe_status moe_tensorfile_find(const moe_tensorfile *file, const char *name,
                                       moe_tensor *tensor);

/* NULL is allowed. */
MOE_API void moe_tensorfile_close(moe_tensorfile *file);

/* ---- Collectives ---- */

/* Every rank sends `bytes` to every rank, itself included. */
typedef struct moe_transfer {
    const void *send; /* [ranks, bytes] by receiver; with `same`, [bytes] */
    void *receive;    /* [ranks, bytes] by sender */
    size_t bytes;
    bool same; /* all receivers get the same bytes, which makes it an all-gather */
} moe_transfer;

/* How ranks reach each other. On a GPU the functions enqueue their work on `stream`, and on the
 * host they finish it. They return NULL, or a sentence on their failure, which is copied. */
typedef struct moe_collectives {
    size_t size;
    int32_t rank, ranks;
    bool on_gpu; /* where the arrays are */
    void *state;
    const char *(*exchange)(const struct moe_collectives *self, const moe_transfer *transfers,
                            int32_t count, void *stream);
    /* Sums in place. If it is NULL, and for a batch-invariant layer, the library makes two
     * exchanges and sums in F32, in the order of the ranks. */
    const char *(*all_reduce)(const struct moe_collectives *self, void *values, int64_t count,
                              moe_dtype dtype, void *stream);
} moe_collectives;

#define MOE_COLLECTIVES_INIT MOE_INIT_(moe_collectives, MOE_SET_(size, sizeof(moe_collectives)))

/* `comm` is the caller's ncclComm_t, which outlives the layers that use it. The functions are
 * looked up in the copy of NCCL that the process has loaded. */
MOE_API moe_status moe_collectives_nccl(void *comm, moe_collectives *collectives);

/* For layers on the CPU. Include <mpi.h> first: MPI libraries differ in their ABI, so this is
 * compiled against the caller's, and moekit links none. */
#ifdef MPI_VERSION
static inline const char *moe_mpi_exchange(const moe_collectives *self,
                                           const moe_transfer *transfers, int32_t count,
                                           void *stream) {
    static __thread char sentence[MPI_MAX_ERROR_STRING];
    int error = MPI_SUCCESS, length = 0;
    (void)stream;
    for (const moe_transfer *t = transfers; error == MPI_SUCCESS && t < transfers + count; t++) {
        if (t->bytes > INT32_MAX)
            return "MPI takes less than 2 GiB for each rank";
        error = (t->same ? MPI_Allgather : MPI_Alltoall)(t->send, (int)t->bytes, MPI_BYTE,
                                                         t->receive, (int)t->bytes, MPI_BYTE,
                                                         *(MPI_Comm *)self->state);
    }
    if (error == MPI_SUCCESS)
        return NULL;
    return MPI_Error_string(error, sentence, &length) == MPI_SUCCESS ? sentence : "MPI failed";
}

/* `*comm` outlives the layers that use it. Failures come back only if its error handler is
 * MPI_ERRORS_RETURN; by default MPI ends the job. */
static inline moe_collectives moe_collectives_mpi(MPI_Comm *comm) {
    moe_collectives made = {sizeof made, 0, 0, false, comm, moe_mpi_exchange, NULL};
    (void)MPI_Comm_rank(*comm, &made.rank);
    (void)MPI_Comm_size(*comm, &made.ranks);
    return made;
}
#endif

/* ---- Layers on several ranks ---- */

/* What a description's tp_* and ep_* fields leave open. Every part is optional. */
typedef struct moe_parallel {
    size_t size;
    /* Over all tp_size x ep_size ranks, this one being ep_rank x tp_size + tp_rank. Without them,
     * the output is this rank's part of the sum. */
    const moe_collectives *collectives;
    /* [ep_size, slots] on the host: the experts that each ep_rank holds, and -1 for none. Every
     * expert is somewhere. Tokens take turns among the replicas of one that several ranks hold. */
    const int32_t *placement;
    /* [E] on the layer's device, outliving it. Every forward adds to each expert's entry the
     * number of tokens that chose it, wherever the expert is. */
    int64_t *token_counts;
    int32_t slots;
} moe_parallel;

#define MOE_PARALLEL_INIT MOE_INIT_(moe_parallel, MOE_SET_(size, sizeof(moe_parallel)))

/* One rank's part of a layer. */
typedef struct moe_rank_part {
    size_t size;
    size_t packed_size; /* the bytes that moe_parallel_create needs */
    /* What it sends to other ranks, and receives, for each token of a call. */
    size_t bytes_per_token;
    int32_t first_expert, experts; /* with a placement, first_expert is -1 */
    int32_t first_feature, features;
    int32_t first_shared_feature, shared_features;
} moe_rank_part;

#define MOE_RANK_PART_INIT MOE_INIT_(moe_rank_part, MOE_SET_(size, sizeof(moe_rank_part)))

/* Touches no device and no collective. */
MOE_API moe_status moe_parallel_part(const moe_desc *desc, const moe_device *device,
                                     const moe_parallel *parallel, moe_rank_part *part);

/* As moe_explain, for moe_parallel_create. A verdict's packed_size is of the weights alone. */
MOE_API moe_status moe_parallel_explain(const moe_desc *desc, const moe_device *device,
                                        const moe_parallel *parallel, int32_t kernel,
                                        moe_verdict *verdict);

/* As moe_layer_create. With collectives, all ranks call it together, and it fails on all of them if
 * it fails on one or if they disagree about the layer. They then call moe_forward together, with
 * the same tokens, and each gets the whole output. A failed collective gives MOE_DEVICE_ERROR.
 *
 * A call begins with an exchange, for which it waits, and fails on all ranks if one refuses it or
 * if their token counts differ. A call that is being captured cannot wait, and skips this; all
 * ranks capture together.
 *
 * A call needs the whole of moe_workspace_size, which stops growing at 16384 tokens: beyond
 * that, the ranks work in rounds. */
MOE_API moe_status moe_parallel_create(const moe_desc *desc, const moe_device *device,
                                       const moe_parallel *parallel, void *memory, size_t bytes,
                                       moe_layer **layer);

/* Changes the placement in place, so captured graphs stay valid. `slots` and each rank's number of
 * experts stay as they are. Experts that are new to their position in this rank's row must be set
 * before the layer runs again. All ranks call it together. Waits for `stream`. */
MOE_API moe_status moe_layer_set_placement(moe_layer *layer, const int32_t *placement,
                                           void *stream);

#ifdef __cplusplus
}
#endif
#endif
