/* A batch as a CUDA graph that Python has captured. Rows go straight from and to the clients' pools. */

#include "gpu.h"

/* Python has a queue for one run at a time, and that is rarely longer. */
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
} CudaQueue;

typedef struct {
    int (*set_context)(void *), (*copy)(void *, void *, size_t, void *);
    int (*launch)(void *, void *), (*synchronize)(void *);
    CudaQueue **queues;
    int64_t count, inputs;
    Tenant *tenant; /* NULL if the model cannot sleep. */
    const volatile int64_t *version; /* It changes only while Python has all the queues. */
} CudaModel;

static CudaQueue *borrow_queue(CudaModel *model) {
    for (int64_t began = now_ns(); now_ns() - began < PATIENCE_NS; usleep(RETRY_US))
        for (int64_t n = 0; n < model->count; n++)
            if (borrow(&model->queues[n]->loan)) return model->queues[n];
    return NULL;
}

static int takes(CudaGraph *graph, Request *request) {
    for (Tensor *input = request->tensors; input < request->tensors + request->inputs; input++)
        if (!has_same_extents(input, &graph->tensors[input->position], 0)) return 0;
    return 1;
}

/* The smallest that has enough rows, and less than half as many again. */
static CudaGraph *find_graph(CudaQueue *queue, Request *request, int64_t rows) {
    CudaGraph *best = NULL;
    for (int64_t n = 0; n < queue->count; n++) {
        CudaGraph *graph = &queue->graphs[n];
        int is_near = rows <= graph->rows && 2 * graph->rows < 3 * rows;
        if (is_near && (!best || graph->rows < best->rows) && takes(graph, request)) best = graph;
    }
    return best;
}

/* Queues the copies of all members' inputs, or of their outputs. */
static int queue_copies(CudaModel *model, CudaQueue *queue, CudaGraph *graph, Request **members,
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
            if (model->copy(to, from, (size_t)part->bytes, queue->handle)) return 0;
            rows += part->bytes;
        }
    }
    return 1;
}

static int run_on(CudaModel *model, CudaQueue *queue, Request **members, int count) {
    int64_t rows = 0;
    for (int member = 0; member < count; member++) {
        rows += members[member]->rows;
        members[member]->version = *model->version;
    }
    if (!rows || queue->is_useless) return FAILED;
    CudaGraph *graph = find_graph(queue, members[0], rows);
    if (!graph) return queue->has_missed = 1, DECLINED;
    if (model->set_context(queue->context)) return FAILED;
    int is_queued = queue_copies(model, queue, graph, members, count, 0) &&
                    !model->launch(graph->executable, queue->handle) &&
                    queue_copies(model, queue, graph, members, count, 1);
    return !model->synchronize(queue->handle) && is_queued ? RAN : FAILED;
}

EXPORT int run_cuda(Request **members, int count, int executor) {
    (void)executor;
    CudaModel *model = members[0]->argument;
    if (model->tenant && !try_to_enter(model->tenant)) return DECLINED;
    CudaQueue *queue = borrow_queue(model);
    int outcome = queue ? run_on(model, queue, members, count) : DECLINED;
    if (queue) give_back(&queue->loan);
    if (model->tenant) stop_using(model->tenant);
    return outcome;
}
