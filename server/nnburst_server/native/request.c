/* Checks a call's shapes, and describes its results. hal.proto has the form of both. */

#include "request.h"

#include <string.h>

static void set_word(Request *request, int64_t *word, int64_t value) {
    if (*word == value) return;
    *word = value;
    request->has_new_shapes = 1;
}

static void predict(Request *request, Tensor *output) {
    output->rank = output->rule_rank;
    for (int64_t axis = 0; axis < output->rank; axis++) {
        int64_t rule = output->rule[axis], source = -1 - rule;
        output->extents[axis] =
            rule >= 0 ? rule : request->tensors[source / MOST_RANK].extents[source % MOST_RANK];
    }
}

int predict_outputs(Request *request) {
    for (int64_t n = 0; n < request->outputs; n++) {
        Tensor *output = &request->tensors[request->inputs + n];
        if (output->rule_rank < 0) continue;
        predict(request, output);
        if (!measure(output)) return 0;
    }
    return 1;
}

/* `words` may lie in the client's memory. Returns 0 for shapes that Python should look at: those
 * that are wrong, empty, or too large for their regions. */
int set_shapes(Request *request, const volatile int64_t *words, size_t count) {
    const volatile int64_t *end = words + count;
    for (int64_t n = 0; n < request->inputs - request->state_tensors; n++) {
        Tensor *tensor = &request->tensors[n];
        int64_t rank = words < end ? *words++ : -1;
        if (rank < 0 || rank > MOST_RANK || rank > end - words) return 0;
        if (tensor->rule_rank >= 0 && rank != tensor->rule_rank) return 0;
        set_word(request, &tensor->rank, rank);
        for (int64_t axis = 0; axis < rank; axis++) {
            int64_t extent = *words++, fixed = tensor->rule_rank >= 0 ? tensor->rule[axis] : -1;
            if (extent <= 0 || (fixed >= 0 && extent != fixed)) return 0;
            set_word(request, &tensor->extents[axis], extent);
        }
        if (!measure(tensor)) return 0;
    }
    return words == end && predict_outputs(request);
}

/* Writes `reply`, and returns its number of words. */
size_t describe_outputs(Request *request) {
    int64_t *word = request->reply;
    for (int64_t n = 0; n < request->outputs - request->state_tensors; n++) {
        Tensor *output = &request->tensors[request->inputs + n];
        *word++ = output->position;
        *word++ = output->bytes;
        *word++ = output->rank;
        for (int64_t axis = 0; axis < output->rank; axis++) *word++ = output->extents[axis];
    }
    return (size_t)(word - request->reply);
}

int has_same_extents(const Tensor *one, const Tensor *other, int64_t free_axis) {
    if (one->rank != other->rank) return 0;
    for (int64_t axis = 0; axis < one->rank; axis++)
        if (axis != free_axis && one->extents[axis] != other->extents[axis]) return 0;
    return 1;
}

/* Shapes a member's part of a batch's output. Returns 0 if that breaks its rule, or has no room. */
int set_part_shape(Tensor *part, const Tensor *whole, int64_t rows) {
    int64_t axis = part->row_axis;
    if (axis == NO_ROWS || axis >= whole->rank) return 0;
    if (part->rule_rank >= 0) return has_same_extents(part, whole, axis) && part->extents[axis] == rows;
    part->rank = whole->rank;
    memcpy(part->extents, whole->extents, (size_t)whole->rank * sizeof(int64_t));
    part->extents[axis] = rows;
    return measure(part);
}
