/* One call in the loop: whether the loop may run it, what it counts, and its reply. */

#include "loop.h"

#include <string.h>
#include <sys/eventfd.h>

/* A client that calls again this soon is likely to do so once more. */
#define EAGER_NS 100000

static void count(Channel *channel, int what, int64_t amount) {
    _Atomic int64_t *total = &channel->counts[what]; /* Only the holder writes to it. */
    atomic_store_explicit(total, atomic_load_explicit(total, memory_order_relaxed) + amount,
                          memory_order_relaxed);
}

/* As in latencies.py. */
static void count_latency(Channel *channel, int what, int64_t ns) {
    uint64_t units = (uint64_t)ns >> 6;
    int shift = 61 - __builtin_clzll(units | 4);
    uint64_t bucket = 4 * (uint64_t)shift + (units >> shift);
    channel->latencies[what][bucket < BUCKETS ? bucket : BUCKETS - 1] += 1;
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
    executor->callers |= UINT64_C(1) << index_of(loop, channel) % 64;
    Executor *poller = loop->poller;
    if (poller && poller != executor) loop->poller = NULL; /* Its caller is not alone any more. */
    if (loop->is_monitor_asleep && atomic_exchange(&loop->is_monitor_asleep, 0))
        eventfd_write(loop->monitor_alarm, 1);
}

/* Returns the request of the posted call, with its shapes set, or NULL if the call is for Python. */
static Request *find_request(Loop *loop, Channel *channel, uint32_t sequence, uint16_t mode) {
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
    if (request->repeat && !is_repeated(request)) return NULL;
    if (channel->cancelled == sequence || mailbox->given_up == sequence + 1) return NULL;

    if (mode == MODE_RUN && !length)
        return set_shapes(request, request->own_shapes, (size_t)request->own_words) ? request : NULL;
    int is_reshaped = mode == (MODE_RUN | MODE_RESHAPED) && request->is_reshapable &&
                      length <= BODY_BYTES && length % 8 == 0;
    return is_reshaped && set_shapes(request, mailbox->request_body, length / 8) ? request : NULL;
}

/* Returns 0 if the posted call is for Python. Else `dismiss` or `conclude` must follow. */
int admit(Loop *loop, Executor *executor, Channel *channel, Call *call, int64_t now) {
    Mailbox *mailbox = channel->mailbox;
    call->channel = channel;
    call->sequence = sequence_in(&mailbox->request_word);
    call->cpu = mailbox->client_cpu;
    call->mode = mailbox->mode;
    note_call(loop, executor, channel, now);
    Request *request = call->request = find_request(loop, channel, call->sequence, call->mode);
    if (request && (!request->state || begin_step(request, mailbox))) return 1;
    channel->running = NULL;
    return 0;
}

/* For a call that has not run, and will be admitted again. */
void dismiss(Call *call) {
    if (call->request->state) end_step(call->request, call->sequence, DECLINED);
    call->channel->running = NULL;
}

/* Tells the client and the daemon, should the worker die, that this call may be the cause. */
void mark_started(Call *call, int64_t began) {
    Request *request = call->request;
    Record *record = call->channel->record;
    atomic_store_explicit(&call->channel->mailbox->started, call->sequence, memory_order_relaxed);
    int64_t used = 0;
    for (int64_t n = 0; n < request->inputs - request->state_tensors; n++) {
        Tensor *input = &request->tensors[n];
        if (used + 2 + input->rank > RECORD_WORDS) break;
        record->words[used++] = input->position;
        record->words[used++] = input->rank;
        for (int64_t axis = 0; axis < input->rank; axis++) record->words[used++] = input->extents[axis];
    }
    record->began = (double)began * 1e-9;
    record->length = 1 + used;
}

/* Writes the reply's body. Returns 0 if the client could not read it. */
static int write_reply(Mailbox *mailbox, Request *request, uint16_t mode) {
    size_t words = describe_outputs(request), bytes = words * sizeof(int64_t);
    if (mode == MODE_RUN) {
        if (words == (size_t)request->last_words && !memcmp(request->reply, request->last_reply, bytes))
            return mailbox->kind = REPLY_REPEATED, 1;
        memcpy(request->last_reply, request->reply, bytes);
        request->last_words = (int64_t)words;
    }
    if (bytes > BODY_BYTES) return 0;
    if (memcmp(mailbox->reply_body, request->reply, bytes)) /* Or its cache line would move. */
        memcpy(mailbox->reply_body, request->reply, bytes);
    mailbox->kind = REPLY_SHAPES;
    mailbox->reply_length = (uint32_t)bytes;
    return 1;
}

static void count_bytes(Channel *channel, Request *request, int members) {
    int is_batch = members > 1 || !request->engine;
    for (int64_t n = 0; n < request->inputs - request->state_tensors; n++)
        count(channel, is_batch ? BYTES_COPIED : BYTES_IMPORTED, request->tensors[n].bytes);
    for (int64_t n = 0; n < request->outputs - request->state_tensors; n++) {
        Tensor *output = &request->tensors[request->inputs + n];
        count(channel, is_batch || output->rule_rank < 0 ? BYTES_COPIED : BYTES_IMPORTED, output->bytes);
    }
}

static void count_run(Channel *channel, Request *request, int members, int64_t began, int64_t took) {
    count(channel, CALLS, 1);
    int64_t waited = since(channel->mailbox->posted_at, began);
    count(channel, QUEUE_NS, waited);
    count(channel, COMPUTE_NS, took);
    count_latency(channel, QUEUE_LATENCIES, waited);
    count_latency(channel, COMPUTE_LATENCIES, took);
    if (request->counts_bytes) count_bytes(channel, request, members);
    /* One run that was preempted must not make the request count as a long one. */
    request->usual_ns += (took - request->usual_ns) / (took < request->usual_ns ? 2 : 8);
}

/* After a run of `members` calls. Returns ANSWERED if only `send_reply` remains. */
int conclude(Call *call, int outcome, int members, int64_t began, int64_t ended) {
    Channel *channel = call->channel;
    Request *request = call->request;
    channel->record->length = 0;
    if (request->state) outcome = end_step(request, call->sequence, outcome);
    int is_answered = outcome == RAN && write_reply(channel->mailbox, request, call->mode);
    int tries_alone = outcome == FAILED && members > 1; /* So that only a bad call fails. */
    request->has_failed = !is_answered && outcome != DECLINED && !tries_alone;
    if (tries_alone) channel->runs_alone = call->sequence;
    if (is_answered) channel->record->method[0] = 0;
    if (is_answered && request->version) channel->mailbox->updated_version = request->version;
    channel->answered_at = ended;
    if (is_answered) count_run(channel, request, members, began, ended - began);
    else atomic_store(&channel->mailbox->started, 0);
    channel->running = NULL;
    /* Python may be cancelling the run at this moment, and must finish before the next begins. */
    if (channel->cancelled == call->sequence) return FOR_PYTHON;
    return is_answered ? ANSWERED : tries_alone ? TRY_AGAIN : FOR_PYTHON;
}

void send_reply(Loop *loop, Call *call, int is_quick, int members) {
    Mailbox *mailbox = call->channel->mailbox;
    mailbox->wants_hand_off = is_quick && call->cpu < CPU_SETSIZE && CPU_ISSET(call->cpu, &loop->cores);
    mailbox->is_queueing = members > 1 && !mailbox->wants_hand_off;
    mailbox->replied_at = call->channel->answered_at;
    atomic_store_explicit(&mailbox->worker_cpu, (uint32_t)sched_getcpu(), memory_order_relaxed);
    if (!publish(&mailbox->reply_word, call->sequence)) return;
    if (mailbox->sleeps_on_word) wake_word(&mailbox->reply_word);
    else ring_socket(call->channel->socket, call->sequence);
}
