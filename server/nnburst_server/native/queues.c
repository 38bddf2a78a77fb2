/* Which executor gets which channel, and how an executor sleeps and wakes.
 *
 * A bit on the board is only a hint that a channel has a call. A channel goes to the one thread that
 * claims it, so a stray or repeated bit does no harm. A lost bit delays a call until its client rings
 * the socket. */

#include "loop.h"

#include <sys/eventfd.h>

/* Python leaves a call to the loop's batches for this long. Then all executors may be in Python. */
#define LEFT_TO_LOOP_NS 2000000

static int is_empty(Loop *loop, Queue *queue) {
    for (int word = 0, words = loop->words_in_use; word < words; word++)
        if (atomic_load(&queue->calls[word])) return 0;
    return 1;
}

int has_other_work(Loop *loop, Executor *executor) {
    return loop->has_python_work || !is_empty(loop, executor->queue) ||
           !is_empty(loop, &loop->board->shared) || !is_empty(loop, &loop->for_python);
}

/* Returns whether this thread was the one to clear it. */
int clear_bit(Queue *queue, int index) {
    uint64_t bit = UINT64_C(1) << index % 64;
    return (atomic_fetch_and(&queue->calls[index / 64], ~bit) & bit) != 0;
}

/* Takes the first bit from the cursor on, so that channels get their turns in a ring. */
int dequeue(Loop *loop, Queue *queue, int *cursor) {
    int words = loop->words_in_use;
    for (int step = 0; words && step <= words; step++) {
        int word = (*cursor / 64 + step) % words;
        uint64_t bits = atomic_load(&queue->calls[word]);
        if (!step) bits &= UINT64_MAX << *cursor % 64;
        for (; bits; bits &= bits - 1) {
            int index = word * 64 + __builtin_ctzll(bits);
            if (clear_bit(queue, index)) return *cursor = index + 1, index;
        }
    }
    return -1;
}

/* Returns whether the caller holds the channel now. If another thread does, it leaves `mark`. */
static int claim(Channel *channel, int mark) {
    for (int found = channel->claim; found != CLOSED && found < mark;)
        if (atomic_compare_exchange_weak(&channel->claim, &found, found == FREE ? HELD : mark))
            return found == FREE;
    return 0;
}

/* Returns whether the caller holds the channel now. */
int take_from(Loop *loop, Queue *queue, int index) {
    return clear_bit(queue, index) && claim(&loop->channels[index], RUNG);
}

/* Returns a channel that it has claimed, or -1. */
int take_channel(Loop *loop, Executor *executor) {
    for (;;) {
        int index = dequeue(loop, &loop->board->shared, &executor->cursor);
        /* Several callers may have woken this one executor. */
        if (index >= 0 && executor->state != OCCUPIED) call_for_help(loop);
        if (index < 0) index = dequeue(loop, executor->queue, &executor->cursor);
        if (index < 0) return -1;
        if (claim(&loop->channels[index], RUNG)) return index;
    }
}

/* Returns 0, and keeps the channel, if Python wants it. */
int let_go(Loop *loop, Queue *queue, int index, int has_new_call) {
    Channel *channel = &loop->channels[index];
    int found = channel->claim;
    while (!atomic_compare_exchange_weak(&channel->claim, &found, found == WANTED ? HELD : FREE)) {
    }
    if (found == WANTED) return 0;
    if (has_new_call || found == RUNG) enqueue(queue, (uint32_t)index);
    return 1;
}

/* As `let_go`. If the channel has a call, that goes into `queue`. */
int release_channel(Loop *loop, Queue *queue, int index) {
    Channel *channel = &loop->channels[index];
    /* A call that was posted before this mark has not rung, since its client thought us awake. */
    int has_new_call =
        channel->version != SOCKET_ONLY &&
        !mark_asleep(&channel->mailbox->request_word, sequence_in(&channel->mailbox->reply_word));
    return let_go(loop, queue, index, has_new_call);
}

/* As `release_channel`, for a thread that cannot bring the channel to Python itself. */
void pass_on(Loop *loop, Queue *queue, int index) {
    if (!release_channel(loop, queue, index)) hand_to_python(loop, index);
}

void set_state(Executor *executor, int state) {
    atomic_store_explicit(&executor->state, state, memory_order_relaxed);
    atomic_store(&executor->queue->state, (uint32_t)state);
}

static int wake_one(Loop *loop) {
    atomic_thread_fence(memory_order_seq_cst);
    for (Executor *other = loop->executors; other < loop->executors + loop->count; other++) {
        if (other->state != ASLEEP) continue;
        wake(other->queue);
        return 1;
    }
    return 0;
}

static void find_executor(Loop *loop) {
    if (wake_one(loop)) return;
    for (int n = 0; n < loop->count; n++)
        if (loop->executors[n].state == ABSENT) return (void)eventfd_write(loop->dispatcher_alarm, 1);
}

/* Finds another executor for the calls in the shared queue, if there are any. */
void call_for_help(Loop *loop) {
    if (!is_empty(loop, &loop->board->shared)) find_executor(loop);
}

void hand_to_python(Loop *loop, int index) {
    enqueue(&loop->for_python, (uint32_t)index);
    find_executor(loop);
}

/* Moves a queue's calls to the shared one. */
void share_calls(Loop *loop, Executor *executor, Queue *queue) {
    for (int index, cursor = executor->cursor; (index = dequeue(loop, queue, &cursor)) >= 0;)
        enqueue(&loop->board->shared, (uint32_t)index);
    call_for_help(loop);
}

/* Before work that may take long, or may start threads, which would inherit a pinned core. */
void become_occupied(Loop *loop, Executor *executor) {
    stop_polling(loop, executor);
    set_state(executor, OCCUPIED);
    share_calls(loop, executor, executor->queue);
    pin(loop, executor, UNPINNED);
}

/* Returns 0 if the executor has been retired. */
int sleep_until_needed(Loop *loop, Executor *executor) {
    if (executor->expects_call) {
        executor->expects_call = 0;
        int64_t before = now_ns();
        if (try_yield(&executor->yielding)) judge_yield(&executor->yielding, now_ns() - before);
        if (has_other_work(loop, executor)) return 1;
    }
    uint32_t bell = atomic_load(&executor->queue->bell);
    set_state(executor, ASLEEP);
    if (!has_other_work(loop, executor) && !executor->must_retire)
        syscall(SYS_futex, &executor->queue->bell, FUTEX_WAIT, bell, NULL, NULL, 0);
    if (!executor->must_retire) return set_state(executor, AWAKE), 1;
    executor->must_retire = 0;
    become_occupied(loop, executor);
    executor->active_at = 0;
    set_state(executor, ABSENT);
    /* Whoever found it present a moment ago has not asked for a new one. */
    if (has_other_work(loop, executor)) eventfd_write(loop->dispatcher_alarm, 1);
    return 0;
}

/* The rest is for Python. */

/* Returns whether the caller holds the channel now. If not, its holder will bring it to Python. */
EXPORT int claim_channel(Loop *loop, int index) {
    return claim(&loop->channels[index], WANTED);
}

EXPORT int release_from_python(Loop *loop, int index) {
    int is_released = release_channel(loop, &loop->board->shared, index);
    call_for_help(loop);
    return is_released;
}

/* Wakes the callers of a batch, whose channels the caller holds. It runs without the GIL, since
 * each one that wakes may take this thread's core. */
EXPORT void wake_callers(Loop *loop, const int *indices, int count) {
    for (int n = 0; n < count; n++) {
        Channel *channel = &loop->channels[indices[n]];
        ring_socket(channel->socket, sequence_in(&channel->mailbox->reply_word));
    }
}

/* The caller has the GIL, so no request is freed meanwhile. */
static int is_left_to_loop(Loop *loop, Channel *channel) {
    if (!channel->batcher || channel->is_python_only || loop->is_exclusive || !has_call(channel)) return 0;
    Request *request = channel->requests[channel->mailbox->slot % SLOTS];
    if (!request || request->has_failed || (request->repeat && !is_repeated(request))) return 0;
    return since(channel->mailbox->posted_at, now_ns()) < LEFT_TO_LOOP_NS;
}

EXPORT int take_waiting_channel(Loop *loop, int number) {
    Executor *executor = &loop->executors[number];
    int index = dequeue(loop, &loop->for_python, &executor->cursor), left[MOST_MEMBERS], count = 0;
    if (index >= 0) return index;
    while ((index = take_channel(loop, executor)) >= 0 && count < MOST_MEMBERS &&
           is_left_to_loop(loop, &loop->channels[index]))
        left[count++] = index;
    for (int n = 0; n < count; n++) pass_on(loop, &loop->board->shared, left[n]);
    if (count) call_for_help(loop);
    return index;
}

/* Has the next free executor return to Python. Returns 0 if none was asleep. */
EXPORT int summon_executor(Loop *loop) {
    loop->has_python_work = 1;
    return wake_one(loop);
}

/* Returns the number for a new thread, or -1. With a `cpu`, only that core's executor will do. */
EXPORT int reserve_executor(Loop *loop, int cpu) {
    for (int n = 0; n < loop->count; n++) {
        int expected = ABSENT;
        if (cpu >= 0 && n != loop->executor_of_cpu[cpu % MOST_CPUS]) continue;
        if (!atomic_compare_exchange_strong(&loop->executors[n].state, &expected, OCCUPIED)) continue;
        loop->executors[n].queue->state = OCCUPIED;
        return n;
    }
    return -1;
}

/* Ends the threads that have run nothing since `before`, but for the one that ran last. */
EXPORT void retire_executors(Loop *loop, int64_t before) {
    Executor *end = loop->executors + loop->count, *latest = loop->executors;
    for (Executor *executor = latest; executor < end; executor++)
        if (executor->active_at > latest->active_at) latest = executor;
    for (Executor *executor = loop->executors; executor < end; executor++) {
        if (executor == latest || executor->state != ASLEEP || executor->active_at >= before) continue;
        executor->must_retire = 1;
        wake(executor->queue);
    }
}
