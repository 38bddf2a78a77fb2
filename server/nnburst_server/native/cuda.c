/* A batch as a CUDA graph that Python has captured. Rows go straight from and to the clients' pools. */

#include "loop.h"

/* Python has a stream for one run at a time, and that is rarely longer. */
#define PATIENCE_NS 5000000
#define RETRY_US 20

typedef struct {
    void *executable;
    int64_t rows;
    Tensor *tensors; /* On the device: all of the model's inputs, then all of its outputs. */
} CudaGraph;

typedef struct {
    Loan loan;
    void *context, *handle;
    CudaGraph *graphs;
    int64_t count;
    int64_t is_useless;          /* It will never have graphs. */
    volatile int64_t has_missed; /* It lacked a graph, so Python's next run should be on it. */
} CudaStream;

typedef struct {
    int (*set_context)(void *), (*copy)(void *, void *, size_t, void *);
    int (*launch)(void *, void *), (*synchronize)(void *);
    CudaStream **streams;
    int64_t count, inputs;
} CudaModel;

static CudaStream *borrow_stream(CudaModel *model) {
    for (int64_t began = now_ns(); now_ns() - began < PATIENCE_NS; usleep(RETRY_US))
        for (int64_t n = 0; n < model->count; n++)
            if (borrow(&model->streams[n]->loan)) return model->streams[n];
    return NULL;
}

static int takes(CudaGraph *graph, Request *request) {
    for (Tensor *input = request->tensors; input < request->tensors + request->inputs; input++)
        if (!has_same_extents(input, &graph->tensors[input->position], 0)) return 0;
    return 1;
}

/* The smallest that has enough rows, and less than half as many again. */
static CudaGraph *find_graph(CudaStream *stream, Request *request, int64_t rows) {
    CudaGraph *best = NULL;
    for (int64_t n = 0; n < stream->count; n++) {
        CudaGraph *graph = &stream->graphs[n];
        int is_near = rows <= graph->rows && 2 * graph->rows < 3 * rows;
        if (is_near && (!best || graph->rows < best->rows) && takes(graph, request)) best = graph;
    }
    return best;
}

/* Queues the copies of all members' inputs, or of their outputs. */
static int queue_copies(CudaModel *model, CudaStream *stream, CudaGraph *graph, Request **members,
                        int count, int is_output) {
    int64_t inputs = members[0]->inputs, end = inputs + (is_output ? members[0]->outputs : 0);
    for (int64_t n = is_output ? inputs : 0; n < end; n++) {
        Tensor *whole = &graph->tensors[members[0]->tensors[n].position + is_output * model->inputs];
        char *rows = whole->data;
        for (int member = 0; member < count; member++) {
            Tensor *part = &members[member]->tensors[n];
            if (part->row_axis != 0 || part->item_size != whole->item_size) return 0;
            if (is_output && !set_part_shape(part, whole, members[member]->rows)) return 0;
            if (whole->extents[0] != graph->rows) return 0;
            if (!part->bytes) continue;
            char *to = is_output ? part->data : rows, *from = is_output ? rows : part->data;
            if (model->copy(to, from, (size_t)part->bytes, stream->handle)) return 0;
            rows += part->bytes;
        }
    }
    return 1;
}

static int run_on(CudaModel *model, CudaStream *stream, Request **members, int count) {
    int64_t rows = 0;
    for (int member = 0; member < count; member++) rows += members[member]->rows;
    if (!rows || stream->is_useless) return FAILED;
    CudaGraph *graph = find_graph(stream, members[0], rows);
    if (!graph) return stream->has_missed = 1, DECLINED;
    if (model->set_context(stream->context)) return FAILED;
    int is_queued = queue_copies(model, stream, graph, members, count, 0) &&
                    !model->launch(graph->executable, stream->handle) &&
                    queue_copies(model, stream, graph, members, count, 1);
    return !model->synchronize(stream->handle) && is_queued ? RAN : FAILED;
}

EXPORT int run_cuda(Request **members, int count, int executor) {
    (void)executor;
    CudaModel *model = members[0]->argument;
    CudaStream *stream = borrow_stream(model);
    if (!stream) return DECLINED;
    int outcome = run_on(model, stream, members, count);
    give_back(&stream->loan);
    return outcome;
}
