/* An executor's loop. It answers repeated calls without the GIL, and brings all else to Python.
 *
 * It knows no engine. Of the scheduler's rules it applies only the one for batches. A call to which
 * another applies is one that Python has not offered to it. */

#include "loop.h"

#include <stdlib.h>

enum { SUMMONED = -1, RETIRED = -2 };

static void set_running_since(Loop *loop, Executor *executor, int64_t time) {
    if (executor->later[0]) time = executor->later[0]->began;
    executor->running_since = time;
    atomic_store_explicit(&executor->queue->running_since, time, memory_order_relaxed);
    if (!time && loop->is_exclusive) loop->has_python_work = 1; /* A call may have waited for this. */
}

/* A quick run is served on its caller's core. */
static void choose_core(Loop *loop, Executor *executor, Call *call, int is_quick) {
    if (!is_quick) return become_occupied(loop, executor);
    if (executor->polling_since) return;
    if (!call->channel->mailbox->hands_off) {
        if (executor->cpu == (int)call->cpu) pin(loop, executor, UNPINNED); /* The caller is using it. */
    } else if (is_own_core(loop, executor, call->cpu)) {
        pin(loop, executor, (int)call->cpu);
    }
}

static int run(Call *calls, int count, int executor, int64_t began) {
    Request *members[MOST_MEMBERS], *first = calls->request;
    for (int n = 0; n < count; n++) {
        members[n] = calls[n].request;
        mark_started(&calls[n], began);
        if (count > 1) calls[n].channel->sequence = -1; /* So that no caller cancels the others' run. */
    }
    if (count == 1 && first->engine) return first->engine(first, executor);
    return first->batch_engine(members, count, executor);
}

/* After a lone call's reply. Returns whether the channel's next call has come. */
static int poll_for_next(Loop *loop, Executor *executor, Channel *channel, int is_quick, int64_t usual_ns) {
    return is_quick ? poll_beside_caller(loop, executor, channel, usual_ns)
                    : poll_in_place(loop, executor, channel);
}

/* After the run. It lets go of the calls' channels from `from` on, and returns the first one's fate. */
static int reply(Loop *loop, Executor *executor, Batch *batch, int outcome, int is_quick, int from) {
    Call *calls = batch->calls;
    Batcher *batcher = calls->channel->batcher;
    int count = batch->count, fates[MOST_MEMBERS];
    int64_t ended = now_ns();
    if (batcher) end_batch(loop, executor, batcher, count, outcome);
    for (int n = 0; n < count; n++) fates[n] = conclude(&calls[n], outcome, count, batch->began, ended);
    set_running_since(loop, executor, 0);

    if (!is_quick) set_state(executor, AWAKE);
    for (int n = 0; n < count; n++) {
        int index = index_of(loop, calls[n].channel);
        if (fates[n] == ANSWERED) send_reply(loop, &calls[n], is_quick, count);
        if (n >= from && fates[n] == FOR_PYTHON) hand_to_python(loop, index);
        else if (n >= from) pass_on(loop, executor->queue, index);
    }
    return fates[0];
}

/* Answers the oldest batch that is left for later, if it has ended or `may_wait`. */
static void collect(Loop *loop, Executor *executor, int may_wait) {
    Batch *batch = executor->later[0];
    int outcome = batch->calls->request->repeat->collect(may_wait);
    if (outcome == LATER) return;
    executor->later[0] = executor->later[1];
    executor->later[1] = NULL;
    reply(loop, executor, batch, outcome, 0, 0);
    free(batch);
}

/* Returns 0 if it had to wait for the batch, whose outcome is then set. */
static int leave_for_later(Loop *loop, Executor *executor, Batch *batch, int *outcome) {
    Batch *kept = executor->later[1] ? NULL : malloc(sizeof *kept);
    if (kept) {
        *kept = *batch;
        executor->later[executor->later[0] != NULL] = kept;
        set_running_since(loop, executor, 0);
        return 1;
    }
    while (executor->later[0]) collect(loop, executor, 1);
    *outcome = batch->calls->request->repeat->collect(1);
    return 0;
}

/* Runs the channel's call, with any that join it. It lets go of their channels, but not of this. */
static int answer(Loop *loop, Executor *executor, Channel *channel) {
    Batch batch;
    Call *calls = batch.calls;
    Batcher *batcher = channel->batcher;
    batch.count = 1;
    batch.began = now_ns();
    set_running_since(loop, executor, batch.began); /* Before `admit`, so that a call that runs alone waits. */
    if (!admit(loop, executor, channel, calls, batch.began)) return set_running_since(loop, executor, 0), FOR_PYTHON;
    if (batcher && !begin_batch(loop, calls)) {
        dismiss(calls);
        set_running_since(loop, executor, 0);
        return PARKED;
    }
    int64_t usual_ns = calls->request->usual_ns;
    int is_quick = !*calls->request->uses_threads && usual_ns <= LONG_RUN_NS;
    if (batcher) gather(loop, executor, &batch, is_quick);
    if (batcher) batch.began = now_ns();
    choose_core(loop, executor, calls, is_quick);
    int count = batch.count;
    int outcome = !batcher || is_trusted(calls, count) ? run(calls, count, executor->number, batch.began) : DECLINED;
    if (outcome == LATER && leave_for_later(loop, executor, &batch, &outcome)) return HELD_FOR_LATER;
    int fate = reply(loop, executor, &batch, outcome, is_quick, 1);
    if (fate != ANSWERED || executor->later[0]) return fate;
    if (count > 1) stop_polling(loop, executor);
    int has_come = count == 1 && poll_for_next(loop, executor, channel, is_quick, usual_ns);
    executor->expects_call = is_quick && channel->eager_calls;
    /* After polling it goes home, since the next caller there will yield to it. */
    if (!has_come && executor->cpu == BESIDE_CALLER)
        pin(loop, executor, is_own_core(loop, executor, calls->cpu) ? (int)calls->cpu : UNPINNED);
    return has_come ? NEXT_HAS_COME : ANSWERED;
}

/* Serves a held channel, and lets go of it. Returns 0, and keeps it, if it is for Python. */
static int serve_channel(Loop *loop, Executor *executor, int index) {
    Channel *channel = &loop->channels[index];
    int fate = channel->version != SOCKET_ONLY && has_call(channel) ? NEXT_HAS_COME : ANSWERED;
    while (fate == NEXT_HAS_COME) fate = answer(loop, executor, channel);
    if (fate == HELD_FOR_LATER) return 1;
    if (fate == PARKED) return let_go(loop, executor->queue, index, 0);
    return fate != FOR_PYTHON && release_channel(loop, executor->queue, index);
}

/* Returns a channel that Python must serve, or SUMMONED, or RETIRED. `answered` is a channel that
 * Python has just answered and still holds, or -1. */
EXPORT int serve(Loop *loop, int number, int answered) {
    Executor *executor = &loop->executors[number];
    int index = answered;
    executor->active_at = now_ns();
    set_state(executor, AWAKE);
    if (index >= 0) {
        Channel *channel = &loop->channels[index];
        channel->answered_at = executor->active_at;
        int has_come = channel->version != SOCKET_ONLY && poll_in_place(loop, executor, channel);
        if (has_come ? serve_channel(loop, executor, index)
                     : release_channel(loop, executor->queue, index))
            index = SUMMONED;
    }
    while (index < 0 && !(loop->has_python_work && atomic_exchange(&loop->has_python_work, 0))) {
        if ((index = dequeue(loop, &loop->for_python, &executor->cursor)) >= 0) break;
        if (executor->later[0]) collect(loop, executor, 0);
        index = take_channel(loop, executor);
        if (index < 0 && executor->later[0]) sched_yield();
        else if (index < 0 && !sleep_until_needed(loop, executor)) return RETIRED;
        if (index >= 0 && serve_channel(loop, executor, index)) index = SUMMONED;
    }
    while (executor->later[0]) collect(loop, executor, 1);
    become_occupied(loop, executor);
    return index;
}
