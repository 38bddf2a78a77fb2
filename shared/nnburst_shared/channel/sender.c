/* Sender: posts a call, wakes an executor, and waits a few milliseconds at most for the reply.
 *
 * Every longer wait is Python's, on the socket. So deadlines, Ctrl-C, a worker's death and green
 * threads need nothing here. */

#include "module.h"

#include <string.h>
#include <sys/mman.h>

#include "layout.h"

/* Past this, the wake-up that polling saves is a small part of the run. */
#define POLL_NS 1000000
/* Less than a sleep and a wake-up cost. A yield is a system call, so a poller makes few. */
#define SHORT_POLL_NS 20000
/* A yield that took this long gave the core to someone who needs it. */
#define CROWDED_NS 15000
/* A timer that ends after the kernel's next tick is much cheaper to set than an earlier one. */
#define SLEEP_NS 5000000

enum { FREE_MISSES = 2, LONGEST_PAUSE = 256 };

typedef struct {
    PyObject_HEAD
    Py_buffer view;
    Mailbox *mailbox;
    int socket;
    Board *board;
    size_t board_bytes;
    uint32_t executors, channel;
    uint32_t misses, pause; /* After missed polls, this many calls poll only briefly. */
    Yielding yielding;
    Queue *detour;        /* An executor that has fewer callers than this core's, or NULL. */
    int64_t compared_at;
    uint32_t comparisons;
} Sender;

static Queue *queue_of(Sender *self, int cpu) {
    return &self->board->executors[self->board->executor_of_cpu[(unsigned)cpu % MOST_CPUS] %
                                   self->executors];
}

/* The kernel spreads threads that want to run, but not those that wait for a reply. So callers can
 * pile up on one core. Then some of them go to an executor that has fewer. */
static Queue *choose_queue(Sender *self, int cpu, int64_t now) {
    Queue *own = queue_of(self, cpu);
    if (now - self->compared_at > 2 * LATELY_NS) {
        /* Callers look at different times and places, or all would go to the same one. */
        uint32_t place = self->channel * 7 + self->comparisons++;
        self->compared_at = now + (int64_t)(place % 8) * LATELY_NS / 4;
        Queue *other = &self->board->executors[place % self->executors];
        uint32_t here = own->callers, there = other->callers;
        if (self->detour) self->detour = here < self->detour->callers ? NULL : self->detour;
        else if (other->state == AWAKE && here > 2 && here > there + there / 2) self->detour = other;
    }
    if (self->detour && self->detour->state != AWAKE) self->detour = NULL;
    return self->detour ? self->detour : own;
}

/* Gives the call to this core's executor. Returns 0 if that one cannot take it soon. */
static int hand_off(Sender *self, Queue *queue, uint32_t sequence, int64_t now) {
    uint32_t state = atomic_load(&queue->state);
    if (state == ABSENT) ring_socket(self->socket, sequence); /* The worker then starts it. */
    if (state != ASLEEP && state != AWAKE) return 0;
    if (since(atomic_load(&queue->running_since), now) > LONG_RUN_NS) return 0;
    enqueue(queue, self->channel);
    state = atomic_load(&queue->state);
    if (state == ASLEEP) wake(queue);
    return state == ASLEEP || state == AWAKE;
}

/* Gives the call to whichever executor is free first. */
static void offer_to_all(Sender *self, Queue *last_choice, uint32_t sequence) {
    enqueue(&self->board->shared, self->channel);
    Queue *sleeper = NULL;
    int is_one_absent = 0;
    for (uint32_t n = 0; n < self->executors && (!sleeper || sleeper == last_choice); n++) {
        uint32_t state = atomic_load(&self->board->executors[n].state);
        if (state == ASLEEP) sleeper = &self->board->executors[n];
        is_one_absent |= state == ABSENT;
    }
    if (sleeper) wake(sleeper);
    else if (is_one_absent) ring_socket(self->socket, sequence);
}

static int has_reply(Sender *self, uint32_t seen) {
    return sequence_in(&self->mailbox->reply_word) != seen;
}

/* Lets the executor on this core run. It yields only once: if the worker is in another scheduling
 * group, the kernel may give the core straight back, until this process has had half of the time. */
static void wait_here(Sender *self, uint32_t seen) {
    Mailbox *mailbox = self->mailbox;
    if (has_reply(self, seen)) return;
    if (try_yield(&self->yielding) && has_reply(self, seen))
        return judge_yield(&self->yielding, since(mailbox->replied_at, now_ns()));
    struct timespec patience = {0, SLEEP_NS};
    mailbox->sleeps_on_word = 1;
    if (mark_asleep(&mailbox->reply_word, seen))
        syscall(SYS_futex, &mailbox->reply_word, FUTEX_WAIT, seen << 1 | 1, &patience, NULL, 0);
    mailbox->sleeps_on_word = 0;
}

/* Returns whether the reply came within the window. Gives up early on a crowded core. */
static int spin(Sender *self, uint32_t seen, int64_t start, int64_t window) {
    for (int64_t now = start; now - start < window;) {
        if (atomic_load(&self->mailbox->worker_cpu) != (uint32_t)sched_getcpu()) {
            for (int64_t until = now + SHORT_POLL_NS; now < until; now = now_ns()) {
                for (int i = 0; i < 8; i++) {
                    if (has_reply(self, seen)) return 1;
                    relax();
                }
            }
        }
        if (now - start >= window) break;
        int64_t before = now_ns();
        sched_yield();
        now = now_ns();
        if (has_reply(self, seen)) return now - start < window;
        if (now - before > CROWDED_NS) break;
    }
    return 0;
}

/* Polls for an executor on another core. After repeated misses it pauses, twice as long each time. */
static void wait_elsewhere(Sender *self, uint32_t seen, int64_t start) {
    if (spin(self, seen, start, self->pause ? SHORT_POLL_NS : POLL_NS)) {
        self->misses = self->pause ? 0 : self->misses / 2;
        self->pause = 0;
    } else if (self->pause) {
        self->pause--;
    } else {
        self->pause = 1u << self->misses >> FREE_MISSES;
        self->misses += self->pause < LONGEST_PAUSE;
    }
}

static void post_and_wait(Sender *self, uint32_t sequence, int waits) {
    Mailbox *mailbox = self->mailbox;
    uint32_t seen = (sequence - 1) & INT32_MAX;
    int cpu = sched_getcpu(), is_quick = mailbox->wants_hand_off != 0, is_here = 0;
    int64_t now = mailbox->posted_at = now_ns();
    mailbox->hands_off = is_quick && waits;
    atomic_store_explicit(&mailbox->client_cpu, (uint32_t)cpu, memory_order_relaxed);
    if (publish(&mailbox->request_word, sequence)) {
        if (is_quick && waits && hand_off(self, choose_queue(self, cpu, now), sequence, now)) is_here = 1;
        else offer_to_all(self, is_quick ? queue_of(self, cpu) : NULL, sequence);
    } else {
        is_here = is_quick && mailbox->worker_cpu == (uint32_t)cpu;
    }
    /* Polling would take a core from the batch that this call waits for. */
    if (!waits || mailbox->is_queueing) return;
    if (!is_here) return wait_elsewhere(self, seen, now);
    wait_here(self, seen);
    /* The call before it has turned out to be a long one. */
    if (!has_reply(self, seen) && atomic_load(&mailbox->started) != sequence)
        offer_to_all(self, NULL, sequence);
}

/* The arguments are sequence, slot, mode, body and deadline. */
static int write_call(Sender *self, PyObject *const *args, Py_ssize_t count, uint32_t *sequence) {
    char *body;
    Py_ssize_t length;
    if (count != 5) return PyErr_SetString(PyExc_TypeError, "expected 5 arguments"), -1;
    *sequence = (uint32_t)PyLong_AsUnsignedLongMask(args[0]);
    long slot = PyLong_AsLong(args[1]), mode = PyLong_AsLong(args[2]);
    int64_t deadline = args[4] == Py_None ? -1 : PyLong_AsLongLong(args[4]);
    if (PyErr_Occurred() || PyBytes_AsStringAndSize(args[3], &body, &length) < 0) return -1;
    if (length > BODY_BYTES) return PyErr_SetString(PyExc_ValueError, "the body is too long"), -1;
    Mailbox *mailbox = self->mailbox;
    /* Writing an equal body would only take its cache line from the worker. */
    if (memcmp(mailbox->request_body, body, (size_t)length))
        memcpy(mailbox->request_body, body, (size_t)length);
    mailbox->slot = (uint16_t)slot;
    mailbox->mode = (uint16_t)mode;
    mailbox->request_length = (uint32_t)length;
    mailbox->deadline = deadline;
    return 0;
}

static PyObject *Sender_post(PyObject *self, PyObject *const *args, Py_ssize_t count) {
    uint32_t sequence;
    if (write_call((Sender *)self, args, count, &sequence) < 0) return NULL;
    post_and_wait((Sender *)self, sequence, 0);
    Py_RETURN_NONE;
}

/* Returns b"" for a repeated result, the body of a reply of shapes, or else None. */
static PyObject *Sender_exchange(PyObject *self, PyObject *const *args, Py_ssize_t count) {
    uint32_t sequence;
    Mailbox *mailbox = ((Sender *)self)->mailbox;
    if (write_call((Sender *)self, args, count, &sequence) < 0) return NULL;
    Py_BEGIN_ALLOW_THREADS
    post_and_wait((Sender *)self, sequence, 1);
    Py_END_ALLOW_THREADS
    if (sequence_in(&mailbox->reply_word) != sequence) Py_RETURN_NONE;
    uint32_t kind = mailbox->kind, length = mailbox->reply_length;
    if (kind == REPLY_REPEATED) return PyBytes_FromStringAndSize("", 0);
    if (kind != REPLY_SHAPES || !length || length > BODY_BYTES) Py_RETURN_NONE;
    return PyBytes_FromStringAndSize((char *)mailbox->reply_body, length);
}

static int map_board(Sender *self, int descriptor) {
    off_t end = lseek(descriptor, 0, SEEK_END); /* With fstat, a wheel would need glibc 2.33. */
    if (end < 0) return PyErr_SetFromErrno(PyExc_OSError), -1;
    size_t bytes = (size_t)end;
    if (bytes < sizeof(Board) + sizeof(Queue) || self->channel >= MOST_CHANNELS)
        return PyErr_SetString(PyExc_ValueError, "the board has no room for the channel"), -1;
    void *board = mmap(NULL, bytes, PROT_READ | PROT_WRITE, MAP_SHARED, descriptor, 0);
    if (board == MAP_FAILED) return PyErr_SetFromErrno(PyExc_OSError), -1;
    self->board = board;
    self->board_bytes = bytes;
    self->executors = (uint32_t)((bytes - sizeof(Board)) / sizeof(Queue));
    return 0;
}

static PyObject *Sender_new(PyTypeObject *type, PyObject *args, PyObject *Py_UNUSED(keywords)) {
    Sender *self = (Sender *)PyType_GenericAlloc(type, 0);
    int board;
    if (!self) return NULL;
    if (PyArg_ParseTuple(args, "w*iiI", &self->view, &self->socket, &board, &self->channel)) {
        self->mailbox = self->view.buf;
        if ((size_t)self->view.len < sizeof(Mailbox) || (uintptr_t)self->mailbox % 8)
            PyErr_SetString(PyExc_ValueError, "that is no mailbox");
        else if (map_board(self, board) == 0)
            return (PyObject *)self;
    }
    Py_DECREF((PyObject *)self);
    return NULL;
}

static void Sender_dealloc(PyObject *object) {
    Sender *self = (Sender *)object;
    if (self->board) munmap(self->board, self->board_bytes);
    PyBuffer_Release(&self->view);
    free_instance(object);
}

static PyMethodDef methods[] = {
    {"post", FASTCALL(Sender_post), NULL},
    {"exchange", FASTCALL(Sender_exchange), NULL},
    {NULL, NULL, 0, NULL},
};

static PyType_Slot slots[] = {
    {Py_tp_new, Sender_new},
    {Py_tp_dealloc, Sender_dealloc},
    {Py_tp_methods, methods},
    {0, NULL},
};

PyType_Spec sender_spec = {"_polling.Sender", sizeof(Sender), 0, Py_TPFLAGS_DEFAULT, slots};
