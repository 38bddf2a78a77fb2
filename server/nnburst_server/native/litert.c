/* A repeated call on LiteRT. Python compiles the models, and fills in these structures. */

#include <stdatomic.h>
#include <string.h>

#include "request.h"

/* A compiled model with buffers of its own, for one call at a time. */
typedef struct {
    _Atomic int64_t is_taken;
    void *model, **buffers;
    char **memory;
    char unused[96]; /* Keeps the next one's flag out of this one's cache lines. */
} LiteRtInstance;

typedef struct {
    int (*run)(void *, size_t, size_t, void **, size_t, void **);
    LiteRtInstance *instances;
    volatile int64_t usable; /* Python may change it between runs. */
    int64_t inputs, outputs;
} LiteRtModel;

static int run_on(LiteRtModel *model, LiteRtInstance *instance, Request *request) {
    Tensor *tensor = request->tensors;
    for (int64_t n = 0; n < request->inputs; n++, tensor++)
        memcpy(instance->memory[tensor->position], tensor->data, (size_t)tensor->bytes);
    if (model->run(instance->model, 0, (size_t)model->inputs, instance->buffers,
                   (size_t)model->outputs, instance->buffers + model->inputs))
        return FAILED;
    for (int64_t n = 0; n < request->outputs; n++, tensor++)
        memcpy(tensor->data, instance->memory[model->inputs + tensor->position], (size_t)tensor->bytes);
    return RAN;
}

EXPORT int run_litert(Request *request, int executor) {
    LiteRtModel *model = request->argument;
    for (int64_t n = 0; n < request->outputs; n++)
        if (request->tensors[request->inputs + n].rule_rank < 0) return DECLINED;
    for (int64_t step = 0, usable = model->usable; step < usable; step++) {
        LiteRtInstance *instance = &model->instances[(executor + step) % usable];
        if (atomic_load(&instance->is_taken) || atomic_exchange(&instance->is_taken, 1)) continue;
        int outcome = run_on(model, instance, request);
        atomic_store(&instance->is_taken, 0);
        return outcome;
    }
    return DECLINED;
}
