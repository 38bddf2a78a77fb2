/* Where an executor runs, and when it polls.
 *
 * Usually it is pinned to its callers' core, and they take turns. A lone, eager caller is served
 * sooner from a second core, so then the executor moves there and polls, until that core is needed. */

#include "loop.h"

#include <sys/resource.h>

/* Moving costs about as much as this many hand-offs. */
#define EAGER_CALLS_TO_MOVE 64
/* Past this, the hand-off is a small part of the run. */
#define TINY_RUN_NS 200000
#define LONE_NS 2000000
#define CHECK_EVERY_NS 1000000
#define CROWDED_SWITCHES 4
#define PAYING_STAY_NS 10000000
#define LONGEST_PAUSE_NS 1000000000
#define USUAL_POLL_NS 100000

int is_own_core(Loop *loop, Executor *executor, uint32_t cpu) {
    return cpu < CPU_SETSIZE && CPU_ISSET(cpu, &loop->cores) &&
           loop->executor_of_cpu[cpu] == executor->number;
}

void pin(Loop *loop, Executor *executor, int cpu) {
    if (executor->cpu == cpu) return;
    cpu_set_t cores = loop->cores;
    if (cpu >= 0) {
        CPU_ZERO(&cores);
        CPU_SET(cpu, &cores);
    }
    sched_setaffinity(0, sizeof cores, &cores); /* If it fails, calls are only slower. */
    executor->cpu = cpu;
}

static void move_away_from(Loop *loop, Executor *executor, uint32_t cpu) {
    cpu_set_t cores = loop->cores;
    if (cpu < CPU_SETSIZE) CPU_CLR(cpu, &cores);
    sched_setaffinity(0, sizeof cores, &cores);
    executor->cpu = BESIDE_CALLER;
}

static int64_t preemptions(void) {
    struct rusage usage;
    return getrusage(RUSAGE_THREAD, &usage) ? 0 : usage.ru_nivcsw;
}

static int is_lone(Loop *loop, Executor *executor, int64_t now) {
    for (Executor *other = loop->executors; other < loop->executors + loop->count; other++)
        if (other != executor && (other->state == OCCUPIED || now - other->active_at < LONE_NS))
            return 0;
    return !has_other_work(loop, executor);
}

/* Whether another thread has had this core for long, or often. A yield would find out sooner, but
 * would also give the core to threads that are meant to get only idle time. */
static int is_crowded(Executor *executor, int64_t now) {
    int64_t elapsed = now - executor->checked_at, before = executor->switches;
    if (!executor->polling_since || elapsed < CHECK_EVERY_NS) return 0;
    executor->switches = preemptions();
    executor->checked_at = now;
    return executor->switches - before >= (elapsed > 2 * CHECK_EVERY_NS ? 1 : CROWDED_SWITCHES);
}

enum { WAS_NEEDED, TIMED_OUT, HAS_COME };

/* Waits for the channel's next call. */
static int spin(Loop *loop, Executor *executor, Channel *channel) {
    uint32_t seen = sequence_in(&channel->mailbox->reply_word);
    for (int64_t start = now_ns(), now = start; now - start < channel->poll_ns; now = now_ns()) {
        int is_needed = channel->claim == WANTED || has_other_work(loop, executor) ||
                        (executor->polling_since && loop->poller != executor) ||
                        is_crowded(executor, now);
        if (is_needed) return WAS_NEEDED;
        for (int i = 0; i < 8; i++) {
            if (sequence_in(&channel->mailbox->request_word) != seen) return HAS_COME;
            relax();
        }
        if (channel->mailbox->client_cpu == (uint32_t)sched_getcpu()) sched_yield();
    }
    return TIMED_OUT;
}

/* A stay that was too short to pay doubles the pause before the next. */
void stop_polling(Loop *loop, Executor *executor) {
    if (!executor->polling_since) return;
    int64_t now = now_ns(), pause = 2 * loop->polling_pause + CHECK_EVERY_NS;
    if (now - executor->polling_since > PAYING_STAY_NS) pause = 0;
    loop->polling_pause = pause < LONGEST_PAUSE_NS ? pause : LONGEST_PAUSE_NS;
    loop->no_polling_until = now + loop->polling_pause;
    executor->polling_since = 0;
    Executor *expected = executor;
    atomic_compare_exchange_strong(&loop->poller, &expected, NULL);
}

static int start_polling(Loop *loop, Executor *executor, Channel *channel, int64_t run_ns) {
    int64_t now = channel->answered_at;
    int is_due = channel->poll_ns > USUAL_POLL_NS ||
                 (run_ns < TINY_RUN_NS && channel->eager_calls % EAGER_CALLS_TO_MOVE == 0 &&
                  channel->eager_calls);
    if (!is_due || now < loop->no_polling_until || !is_lone(loop, executor, now)) return 0;
    loop->poller = executor;
    move_away_from(loop, executor, channel->mailbox->client_cpu);
    executor->polling_since = executor->checked_at = now_ns();
    executor->switches = preemptions();
    return 1;
}

/* After a quick native call. Returns whether the channel's next call has come. */
int poll_beside_caller(Loop *loop, Executor *executor, Channel *channel, int64_t run_ns) {
    if (!channel->poll_ns || loop->count < 2) return 0;
    if (!executor->polling_since && !start_polling(loop, executor, channel, run_ns)) return 0;
    int outcome = spin(loop, executor, channel);
    if (outcome == HAS_COME) return 1;
    /* The core was free all along, so the pause should not grow. */
    if (outcome == TIMED_OUT) loop->polling_pause /= 4;
    stop_polling(loop, executor);
    channel->eager_calls = 0;
    return 0;
}

/* After a call that no hand-off would have served. The executor is not pinned, and stays put. */
int poll_in_place(Loop *loop, Executor *executor, Channel *channel) {
    if (!channel->eager_calls && channel->poll_ns <= USUAL_POLL_NS) return 0;
    return is_lone(loop, executor, now_ns()) && spin(loop, executor, channel) == HAS_COME;
}
