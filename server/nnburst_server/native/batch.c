/* When a model may start a batch, and which waiting calls join it. */

#include "loop.h"

#include <string.h>

static int64_t count_waiting(Loop *loop, Batcher *batcher) {
    int64_t count = 0;
    for (int word = 0, words = loop->words_in_use; word < words; word++) {
        uint64_t bits = loop->parked.calls[word] | loop->board->shared.calls[word];
        for (; bits; bits &= bits - 1) count += loop->channels[word * 64 + __builtin_ctzll(bits)].batcher == batcher;
    }
    return count;
}

/* A device that is busy anyway gains more from a full batch than from an early one. */
static int is_worth_overlapping(Loop *loop, Batcher *batcher) {
    int64_t waiting = count_waiting(loop, batcher);
    return waiting >= batcher->crowd / batcher->at_once || waiting >= batcher->most_rows;
}

static int try_to_begin(Batcher *batcher, int64_t most) {
    for (int64_t running = batcher->running; running < most;)
        if (atomic_compare_exchange_weak(&batcher->running, &running, running + 1)) return 1;
    return 0;
}

/* Returns 0 if the call must wait for a batch to end. It is then parked. */
int begin_batch(Loop *loop, Call *first) {
    Batcher *batcher = first->channel->batcher;
    /* A run on one core needs no limit, since there is only one executor for each. */
    int64_t most = *first->request->uses_threads ? batcher->at_once : INT64_MAX;
    if (try_to_begin(batcher, batcher->shares_device ? 1 : most)) return 1;
    /* It is parked before it looks again, so that a batch that ends meanwhile cannot miss it. */
    int index = index_of(loop, first->channel);
    enqueue(&loop->parked, (uint32_t)index);
    if (batcher->shares_device && !is_worth_overlapping(loop, batcher)) most = 1;
    if (!try_to_begin(batcher, most)) return 0;
    clear_bit(&loop->parked, index);
    return 1;
}

void end_batch(Loop *loop, Executor *executor, Batcher *batcher, int count, int outcome) {
    if (outcome == RAN) batcher->sizes[count]++;
    if (batcher->shares_device) batcher->crowd = batcher->running_calls + count_waiting(loop, batcher);
    if (batcher->linger_ns) batcher->ended_at = now_ns(), batcher->answered = count;
    batcher->running_calls -= count;
    batcher->running--;
    share_calls(loop, executor, &loop->parked);
}

/* Whether a batch of this size may run without a trial. */
int is_trusted(Call *calls, int count) {
    /* An engine that runs only batches may add rows to a lone call. */
    if (count == 1 && calls->request->engine) return 1;
    Batcher *batcher = calls->channel->batcher;
    int64_t rows = 0;
    for (int n = 0; n < count; n++) rows += calls[n].request->rows;
    if (rows <= batcher->trusted_rows) return 1;
    batcher->declined_rows = rows;
    return 0;
}

/* Sets the request's rows. Returns 0 if the call must run by itself. */
static int can_join(Call *call) {
    Request *request = call->request;
    request->rows = request->repeat ? request->repeat->rows : 0;
    for (Tensor *input = request->tensors; input < request->tensors + request->inputs; input++) {
        if (input->row_axis == NO_ROWS) continue;
        int64_t rows = input->row_axis < input->rank ? input->extents[input->row_axis] : 0;
        if (!rows || (request->rows && rows != request->rows)) return request->rows = 0;
        request->rows = rows;
    }
    return request->rows && call->channel->runs_alone != call->sequence;
}

static int fits(Batch *batch, Call *call) {
    Request *first = batch->calls->request, *request = call->request;
    if (!can_join(call) || request->rows > batch->room) return 0;
    if (request->repeat) return request->repeat->kind == first->repeat->kind;
    if (request->kind != first->kind) return 0;
    for (int64_t n = 0; n < request->inputs; n++) {
        Tensor *one = &first->tensors[n], *other = &request->tensors[n];
        if (!has_same_extents(one, other, one->row_axis)) return 0;
        if (one->row_axis == NO_ROWS && memcmp(one->data, other->data, (size_t)one->bytes)) return 0;
    }
    return 1;
}

static int has_room(Batch *batch) { return batch->room > 0 && batch->count < MOST_MEMBERS; }

/* Adds a held channel's call to the batch, or returns 0. */
static int add(Loop *loop, Executor *executor, Batch *batch, Channel *channel) {
    Call *call = &batch->calls[batch->count];
    if (channel->version == SOCKET_ONLY || !has_call(channel)) return 0;
    if (!admit(loop, executor, channel, call, now_ns())) return 0;
    if (!fits(batch, call)) return dismiss(call), 0;
    batch->room -= call->request->rows;
    return ++batch->count;
}

/* Looks at a queue's channels once each, in a ring that starts after the batch's first. */
static void add_from(Loop *loop, Executor *executor, Batch *batch, Queue *queue) {
    Batcher *batcher = batch->calls->channel->batcher;
    int start = index_of(loop, batch->calls->channel), words = loop->words_in_use, has_left_some = 0;
    uint64_t from_start = UINT64_MAX << start % 64;
    for (int step = 0; step <= words; step++) {
        int word = (start / 64 + step) % words;
        uint64_t bits = atomic_load(&queue->calls[word]);
        bits &= !step ? from_start : step == words ? ~from_start : UINT64_MAX;
        for (; bits && has_room(batch); bits &= bits - 1) {
            int index = word * 64 + __builtin_ctzll(bits);
            Channel *channel = &loop->channels[index];
            if (channel->batcher != batcher || !take_from(loop, queue, index)) continue;
            if (add(loop, executor, batch, channel)) continue;
            pass_on(loop, queue, index);
            has_left_some = 1;
        }
    }
    if (has_left_some) call_for_help(loop);
}

static int add_waiting(Loop *loop, Executor *executor, Batch *batch) {
    int earlier = batch->count;
    add_from(loop, executor, batch, &loop->parked);
    add_from(loop, executor, batch, &loop->board->shared);
    add_from(loop, executor, batch, executor->queue);
    return batch->count > earlier;
}

/* Adds to a batch that has its first call. */
void gather(Loop *loop, Executor *executor, Batch *batch, int is_quick) {
    Call *first = batch->calls;
    Batcher *batcher = first->channel->batcher;
    batch->room = can_join(first) ? batcher->most_rows - first->request->rows : 0;
    add_waiting(loop, executor, batch);
    /* Callers that share this core can post only while they have it. A yield to nobody is free. */
    while (is_quick && has_room(batch) && (uint32_t)batch->count < executor->queue->callers) {
        int64_t before = now_ns();
        if (!try_yield(&executor->yielding)) break;
        judge_yield(&executor->yielding, now_ns() - before);
        if (!add_waiting(loop, executor, batch)) break;
    }
    for (; has_room(batch) && should_linger(batcher, batch->count); sched_yield())
        add_waiting(loop, executor, batch);
    batcher->running_calls += batch->count;
}
