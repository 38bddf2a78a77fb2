/* A bound request, as the loop and an engine see it. native/__init__.py has the same structures. */
#pragma once

#include <stdatomic.h>
#include <stddef.h>
#include <stdint.h>

#define EXPORT __attribute__((visibility("default")))

enum { MOST_RANK = 32, MOST_MEMBERS = 256, NO_ROWS = -1 };

typedef struct {
    char *data;
    int64_t capacity, item_size, position, row_axis;
    int64_t bytes, rank, extents[MOST_RANK];
    /* For an input, the declared shape, in which -1 is open. For an output, how its shape follows
     * from the inputs': -1 - (input * MOST_RANK + axis) copies an extent. A rank of -1 is unknown. */
    int64_t rule_rank, rule[MOST_RANK];
} Tensor;

/* Something that Python lends to the loop, for one run at a time, until it calls `take_back`. */
typedef struct {
    _Atomic uint32_t is_lent, is_in_use;
} Loan;

/* A client's state. It lies in the request's last outputs, and the one before in its last inputs. */
typedef struct {
    Loan loan;
    int64_t sequence; /* Of the call that made it. */
    int64_t has_advanced;
} State;

/* A message of a shared object's that Python knows. It is the request's first tensor. */
typedef struct {
    int64_t rows;     /* 0 if it knows none. */
    const void *kind; /* The same for messages that can share a batch. */
    unsigned char sizes[16];
    const char *known;
    int64_t known_at, known_bytes;
    void *owner;
    int (*start)(void **owners, int count);
    int (*collect)(int may_wait); /* Ends the oldest batch that `start` has left for LATER. */
} Repeat;

typedef struct Request Request;

/* DECLINED: nothing ran. After either of the two others, Python runs the call and words any error. */
enum { RAN, DECLINED, FAILED };
enum { LATER = 3 };

/* Runs the model. It writes each output to its `data`, and sets the shape of one that has no rule. */
typedef int Engine(Request *request, int executor);

/* Runs requests that differ only in their rows, as one. It sets the shape of every output. */
typedef int BatchEngine(Request **members, int count, int executor);

struct Request {
    Engine *engine; /* NULL if even a lone call is a batch. */
    BatchEngine *batch_engine;
    const void *kind; /* The same for requests with the same tensors and options. */
    State *state;
    int64_t state_tensors; /* So many inputs, and as many outputs, are not the client's. */
    void *argument;
    const volatile int64_t *uses_threads;
    Tensor *tensors;
    int64_t inputs, outputs;
    int64_t is_reshapable;
    const int64_t *own_shapes; /* Those of the request itself, for a call that brings none. */
    int64_t own_words;
    int64_t *reply, *last_reply;
    int64_t last_words;
    int64_t has_new_shapes; /* Since the engine last ran. The engine clears it. */
    int64_t has_failed;
    int64_t usual_ns;
    int64_t rows; /* Of the posted call. 0 if its inputs disagree. */
    int64_t counts_bytes; /* 0 if its tensors' sizes say nothing of what a call moves. */
    int64_t version;      /* Set by an engine whose weights are replaced in place, with each run. */
    Repeat *repeat;       /* If it is set, the loop runs only the calls that repeat it. */
};

/* Returns 0 if a size is negative, or is more than the tensor has room for. */
static inline int measure(Tensor *tensor) {
    int64_t bytes = tensor->item_size;
    for (int64_t axis = 0; axis < tensor->rank; axis++)
        if (tensor->extents[axis] < 0 || __builtin_mul_overflow(bytes, tensor->extents[axis], &bytes))
            return 0;
    tensor->bytes = bytes;
    return bytes <= tensor->capacity;
}

/* request.c */
int set_shapes(Request *request, const volatile int64_t *words, size_t count);
int predict_outputs(Request *request);
size_t describe_outputs(Request *request);
int has_same_extents(const Tensor *one, const Tensor *other, int64_t free_axis);
int set_part_shape(Tensor *part, const Tensor *whole, int64_t rows);

/* loan.c */
int borrow(Loan *loan);
void give_back(Loan *loan);
