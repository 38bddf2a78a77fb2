/* An executor's loop. It answers repeated calls without the GIL, and brings all else to Python.
 *
 * It knows no engine, and applies none of the scheduler's rules. A call to which a rule applies is
 * one that Python has not offered to it. */

#include "loop.h"

#include <string.h>
#include <sys/eventfd.h>

enum { SUMMONED = -1, RETIRED = -2 };
/* A client that calls again this soon is likely to do so once more. */
#define EAGER_NS 100000

static void count(Channel *channel, int what, int64_t amount) {
    _Atomic int64_t *total = &channel->counts[what]; /* Only the holder writes to it. */
    atomic_store_explicit(total, atomic_load_explicit(total, memory_order_relaxed) + amount,
                          memory_order_relaxed);
}

static void note_call(Loop *loop, Executor *executor, Channel *channel, int64_t now) {
    int64_t posted_at = now - since(channel->mailbox->posted_at, now);
    channel->eager_calls = posted_at - channel->answered_at < EAGER_NS ? channel->eager_calls + 1 : 0;
    atomic_store_explicit(&executor->active_at, now, memory_order_relaxed);
    if (now - executor->counting_since > LATELY_NS) {
        executor->queue->callers = (uint32_t)__builtin_popcountll(executor->callers);
        executor->callers = 0;
        executor->counting_since = now;
    }
    executor->callers |= UINT64_C(1) << (channel - loop->channels) % 64;
    Executor *poller = loop->poller;
    if (poller && poller != executor) loop->poller = NULL; /* Its caller is not alone any more. */
    if (loop->is_monitor_asleep && atomic_exchange(&loop->is_monitor_asleep, 0))
        eventfd_write(loop->monitor_alarm, 1);
}

/* Returns the request of the posted call, with its shapes set, or NULL if the call is for Python. */
static Request *admit(Loop *loop, Channel *channel, uint32_t sequence, uint16_t mode) {
    Mailbox *mailbox = channel->mailbox;
    uint32_t slot = mailbox->slot, length = mailbox->request_length;
    int64_t deadline = mailbox->deadline;
    /* Python clears its cancellations when the sequence wraps to 0. */
    if (slot >= SLOTS || !sequence || channel->is_python_only || loop->is_exclusive) return NULL;
    if (deadline != -1 && deadline <= clock_ns(CLOCK_BOOTTIME)) return NULL;

    /* Python frees a request only if it is not `running` after it has left its slot. */
    Request *request = channel->requests[slot];
    atomic_store_explicit(&channel->sequence, sequence, memory_order_relaxed);
    channel->running = request;
    if (!request || channel->requests[slot] != request || request->has_failed) return NULL;
    if (channel->cancelled == sequence || mailbox->given_up == sequence + 1) return NULL;

    if (mode == MODE_RUN && !length)
        return set_shapes(request, request->own_shapes, (size_t)request->own_words) ? request : NULL;
    int is_reshaped = mode == (MODE_RUN | MODE_RESHAPED) && request->is_reshapable &&
                      channel->version == HANDS_OFF && length <= BODY_BYTES && length % 8 == 0;
    return is_reshaped && set_shapes(request, mailbox->request_body, length / 8) ? request : NULL;
}

/* Returns whether the run is short enough to be served on its caller's core. */
static int choose_core(Loop *loop, Executor *executor, Channel *channel, Request *request) {
    uint32_t cpu = channel->mailbox->client_cpu;
    if (*request->uses_threads || request->usual_ns > LONG_RUN_NS) {
        become_occupied(loop, executor);
        return 0;
    }
    if (executor->polling_since) return 1;
    if (!channel->mailbox->hands_off) {
        if (executor->cpu == (int)cpu) pin(loop, executor, UNPINNED); /* The caller is using it. */
    } else if (is_own_core(loop, executor, cpu)) {
        pin(loop, executor, (int)cpu);
    }
    return 1;
}

/* Writes all of the reply but its word. Returns 0 if the client could not read it. */
static int write_reply(Channel *channel, Request *request, uint16_t mode) {
    Mailbox *mailbox = channel->mailbox;
    size_t words = describe_outputs(request), bytes = words * sizeof(int64_t);
    if (mode == MODE_RUN) {
        if (words == (size_t)request->last_words && !memcmp(request->reply, request->last_reply, bytes))
            return mailbox->kind = REPLY_REPEATED, 1;
        memcpy(request->last_reply, request->reply, bytes);
        request->last_words = (int64_t)words;
    }
    if (channel->version != HANDS_OFF || bytes > BODY_BYTES) return 0;
    if (memcmp(mailbox->reply_body, request->reply, bytes)) /* Or its cache line would move. */
        memcpy(mailbox->reply_body, request->reply, bytes);
    mailbox->kind = REPLY_SHAPES;
    mailbox->reply_length = (uint32_t)bytes;
    return 1;
}

static void count_run(Channel *channel, Request *request, int64_t waited, int64_t took) {
    count(channel, CALLS, 1);
    count(channel, QUEUE_NS, waited);
    count(channel, COMPUTE_NS, took);
    for (int64_t n = 0; n < request->inputs + request->outputs; n++) {
        int is_copied = n >= request->inputs && request->tensors[n].rule_rank < 0;
        count(channel, is_copied ? BYTES_COPIED : BYTES_IMPORTED, request->tensors[n].bytes);
    }
    /* One run that was preempted must not make the request count as a long one. */
    request->usual_ns += (took - request->usual_ns) / (took < request->usual_ns ? 2 : 8);
}

enum { FOR_PYTHON, ANSWERED, NEXT_HAS_COME };

static int answer(Loop *loop, Executor *executor, Channel *channel) {
    Mailbox *mailbox = channel->mailbox;
    uint32_t sequence = sequence_in(&mailbox->request_word), cpu = mailbox->client_cpu;
    uint16_t mode = mailbox->mode;
    int64_t began = now_ns(), waited = since(mailbox->posted_at, began);
    note_call(loop, executor, channel, began);

    executor->running_since = began; /* Before `admit`, so that a call that runs alone waits. */
    atomic_store_explicit(&executor->queue->running_since, began, memory_order_relaxed);
    Request *request = admit(loop, channel, sequence, mode);
    int is_quick = 0, is_answered = 0;
    int64_t usual_ns = 0;
    if (request) {
        is_quick = choose_core(loop, executor, channel, request);
        atomic_store_explicit(&mailbox->started, sequence, memory_order_relaxed);
        int outcome = request->engine(request, executor->number);
        is_answered = outcome == RAN && write_reply(channel, request, mode);
        request->has_failed = !is_answered && outcome != DECLINED;
        channel->answered_at = now_ns();
        if (is_answered) count_run(channel, request, waited, channel->answered_at - began);
        else atomic_store(&mailbox->started, 0);
        usual_ns = request->usual_ns;
    }
    channel->running = NULL;
    atomic_store_explicit(&executor->queue->running_since, 0, memory_order_relaxed);
    executor->running_since = 0;
    if (loop->is_exclusive) loop->has_python_work = 1; /* A call may have waited for this one. */
    /* Python may be cancelling the run at this moment, and must finish before the next begins. */
    if (!is_answered || channel->cancelled == sequence) return FOR_PYTHON;

    if (!is_quick) set_state(executor, AWAKE);
    mailbox->wants_hand_off = is_quick && cpu < CPU_SETSIZE && CPU_ISSET(cpu, &loop->cores);
    mailbox->replied_at = channel->answered_at;
    atomic_store_explicit(&mailbox->worker_cpu, (uint32_t)sched_getcpu(), memory_order_relaxed);
    if (publish(&mailbox->reply_word, sequence)) {
        if (mailbox->sleeps_on_word) wake_word(&mailbox->reply_word);
        else ring_socket(channel->socket, sequence);
    }
    int has_come = is_quick ? poll_beside_caller(loop, executor, channel, usual_ns)
                            : poll_in_place(loop, executor, channel);
    executor->expects_call = is_quick && channel->eager_calls;
    /* After polling it goes home, since the next caller there will yield to it. */
    if (!has_come && executor->cpu == BESIDE_CALLER)
        pin(loop, executor, is_own_core(loop, executor, cpu) ? (int)cpu : UNPINNED);
    return has_come ? NEXT_HAS_COME : ANSWERED;
}

/* Serves a held channel, and lets go of it. Returns 0, and keeps it, if it is for Python. */
static int serve_channel(Loop *loop, Executor *executor, int index) {
    Channel *channel = &loop->channels[index];
    int outcome = channel->version != SOCKET_ONLY && has_call(channel) ? NEXT_HAS_COME : ANSWERED;
    while (outcome == NEXT_HAS_COME) outcome = answer(loop, executor, channel);
    return outcome == ANSWERED && release_channel(loop, executor->queue, index);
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
        index = take_channel(loop, executor);
        if (index < 0 && !sleep_until_needed(loop, executor)) return RETIRED;
        if (index >= 0 && serve_channel(loop, executor, index)) index = SUMMONED;
    }
    become_occupied(loop, executor);
    return index;
}
