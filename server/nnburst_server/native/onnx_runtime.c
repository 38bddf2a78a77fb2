/* A repeated call on ONNX Runtime. Python fills in `OnnxCall`, from the engine's C API. */

#include <string.h>

#include "request.h"

typedef void Status, Value;

typedef struct {
    Status *(*run)(void *, void *, const char **, Value **, size_t, const char **, size_t, Value **);
    Status *(*wrap_tensor)(void *, void *, size_t, const int64_t *, size_t, int, Value **);
    Status *(*get_data)(Value *, void **);
    Status *(*get_shape)(Value *, void **);
    Status *(*get_rank)(void *, size_t *);
    Status *(*get_extents)(void *, int64_t *, size_t);
    void (*release_shape)(void *), (*release_value)(Value *), (*release_status)(Status *);
    void *memory_info;
} OnnxApi;

typedef struct {
    const OnnxApi *api;
    void *volatile *sessions; /* One for each executor. Python may change them between runs. */
    void *run_options;
    const char **names;
    const int *element_types;
    Value **values; /* Views of the regions, kept while the shapes stay. Python frees the last. */
} OnnxCall;

static int failed(const OnnxApi *api, Status *status) {
    if (status) api->release_status(status);
    return status != NULL;
}

static int wrap_regions(OnnxCall *call, Request *request) {
    const OnnxApi *api = call->api;
    for (int64_t n = 0; n < request->inputs + request->outputs; n++) {
        Tensor *tensor = &request->tensors[n];
        api->release_value(call->values[n]);
        call->values[n] = NULL;
        if (n >= request->inputs && tensor->rule_rank < 0) continue;
        if (failed(api, api->wrap_tensor(api->memory_info, tensor->data, (size_t)tensor->bytes,
                                         tensor->extents, (size_t)tensor->rank,
                                         call->element_types[n], &call->values[n])))
            return 0;
    }
    request->has_new_shapes = 0;
    return 1;
}

/* Copies an output that the engine has allocated. */
static int copy_out(const OnnxApi *api, Value *value, Tensor *output) {
    void *shape, *data;
    size_t rank;
    if (!value || failed(api, api->get_shape(value, &shape))) return 0;
    int is_read = !failed(api, api->get_rank(shape, &rank)) && rank <= MOST_RANK &&
                  !failed(api, api->get_extents(shape, output->extents, rank));
    api->release_shape(shape);
    if (!is_read) return 0;
    output->rank = (int64_t)rank;
    if (!measure(output) || failed(api, api->get_data(value, &data))) return 0;
    if (output->bytes) memcpy(output->data, data, (size_t)output->bytes);
    return 1;
}

EXPORT int run_onnx(Request *request, int executor) {
    OnnxCall *call = request->argument;
    const OnnxApi *api = call->api;
    size_t inputs = (size_t)request->inputs, outputs = (size_t)request->outputs;
    if (request->has_new_shapes && !wrap_regions(call, request)) return FAILED;
    int has_run = !failed(api, api->run(call->sessions[executor], call->run_options, call->names,
                                        call->values, inputs, call->names + inputs, outputs,
                                        call->values + inputs));
    for (size_t n = inputs; n < inputs + outputs; n++) {
        if (request->tensors[n].rule_rank >= 0) continue;
        has_run = has_run && copy_out(api, call->values[n], &request->tensors[n]);
        api->release_value(call->values[n]);
        call->values[n] = NULL;
    }
    return has_run ? RAN : FAILED;
}

static Status *describe(const OnnxApi *api, Value *value, int64_t *words) {
    void *shape, *data = NULL;
    size_t rank = 0;
    Status *status = api->get_shape(value, &shape);
    if (status) return status;
    if (!(status = api->get_rank(shape, &rank)) && rank <= MOST_RANK)
        status = api->get_extents(shape, words + 3, rank);
    api->release_shape(shape);
    if (!status) status = api->get_data(value, &data);
    words[0] = (int64_t)(intptr_t)value;
    words[1] = (int64_t)(intptr_t)data;
    words[2] = (int64_t)rank;
    return status;
}

/* One run for Python, which would otherwise give up and retake the GIL for each tensor.
 * `words` has each input's address, bytes, rank and extents. For each output, `results` gets its
 * value, its address and its rank, and has room for MOST_RANK extents. The caller frees the values. */
EXPORT Status *run_onnx_on_arrays(OnnxCall *call, void *session, size_t inputs, size_t outputs,
                                  const int64_t *words, int64_t *results) {
    const OnnxApi *api = call->api;
    Value **values = call->values;
    Status *status = NULL;
    for (size_t n = 0; n < inputs && !status; n++, words += 3 + words[2])
        status = api->wrap_tensor(api->memory_info, (void *)(intptr_t)words[0], (size_t)words[1],
                                  words + 3, (size_t)words[2], call->element_types[n], &values[n]);
    if (!status)
        status = api->run(session, call->run_options, call->names, values, inputs,
                          call->names + inputs, outputs, values + inputs);
    for (size_t n = 0; n < outputs && !status; n++)
        status = describe(api, values[inputs + n], results + n * (3 + MOST_RANK));
    for (size_t n = 0; n < inputs + outputs; n++) {
        if (n < inputs || status) api->release_value(values[n]);
        values[n] = NULL;
    }
    return status;
}

/* ONNX Runtime calls this when it is given this library as one of custom operators. That is how a
 * library gets the C API of the Python module, and a SessionOptions as that API knows it. */
static _Thread_local void *registered[2];

EXPORT Status *RegisterCustomOps(void *session_options, void *api_base) {
    registered[0] = session_options;
    registered[1] = api_base;
    return NULL;
}

EXPORT void **last_registration(void) { return registered; }
