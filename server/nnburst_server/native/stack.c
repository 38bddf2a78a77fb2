/* A batch for an engine that takes any shapes: stacks the inputs, and cuts the outputs apart. */

#include <stdlib.h>
#include <string.h>

#include "request.h"

enum { ALIGNMENT = 64 };
enum { TO_PART, TO_WHOLE };

static void copy_rows(Tensor *whole, Tensor *part, int64_t first_row, int direction) {
    if (!part->bytes) return;
    size_t blocks = 1;
    for (int64_t axis = 0; axis < part->row_axis; axis++) blocks *= (size_t)part->extents[axis];
    size_t bytes = (size_t)part->bytes / blocks, stride = (size_t)whole->bytes / blocks;
    size_t offset = (size_t)first_row * (bytes / (size_t)part->extents[part->row_axis]);
    for (size_t block = 0; block < blocks; block++) {
        char *in_whole = whole->data + block * stride + offset, *in_part = part->data + block * bytes;
        if (direction == TO_WHOLE) memcpy(in_whole, in_part, bytes);
        else memcpy(in_part, in_whole, bytes);
    }
}

static int allocate(Tensor *tensor, int64_t bytes) {
    tensor->data = aligned_alloc(ALIGNMENT, ((size_t)bytes / ALIGNMENT + 1) * ALIGNMENT);
    return tensor->data != NULL;
}

static int stack_input(Request *batch, Request **members, int count, int64_t n) {
    Tensor *whole = &batch->tensors[n];
    if (whole->row_axis != NO_ROWS) whole->extents[whole->row_axis] = batch->rows;
    if (!measure(whole) || !allocate(whole, whole->bytes)) return 0;
    /* A copy, since a caller that has given up may overwrite its own. */
    if (whole->row_axis == NO_ROWS) memcpy(whole->data, members[0]->tensors[n].data, (size_t)whole->bytes);
    for (int64_t member = 0, row = 0; member < count; row += members[member++]->rows) {
        Tensor *part = &members[member]->tensors[n];
        if (whole->row_axis != NO_ROWS) copy_rows(whole, part, row, TO_WHOLE);
        else if (memcmp(whole->data, part->data, (size_t)whole->bytes)) return 0;
    }
    return 1;
}

static int share_output(Request *batch, Request **members, int count, int64_t n) {
    Tensor *whole = &batch->tensors[n];
    for (int64_t member = 0, row = 0; member < count; row += members[member++]->rows) {
        Tensor *part = &members[member]->tensors[n];
        if (!set_part_shape(part, whole, members[member]->rows)) return 0;
        if (whole->extents[part->row_axis] != batch->rows) return 0;
        copy_rows(whole, part, row, TO_PART);
    }
    return 1;
}

static int run_as_one(Request *batch, Request **members, int count, int executor) {
    int64_t inputs = batch->inputs, tensors = inputs + batch->outputs;
    for (int64_t n = 0; n < inputs; n++)
        if (!stack_input(batch, members, count, n)) return FAILED;
    if (!predict_outputs(batch)) return FAILED;
    for (Tensor *output = batch->tensors + inputs; output < batch->tensors + tensors; output++)
        if (!allocate(output, output->rule_rank < 0 ? output->capacity : output->bytes)) return FAILED;
    int outcome = batch->engine(batch, executor);
    for (int64_t n = inputs; n < tensors && outcome == RAN; n++)
        if (!share_output(batch, members, count, n)) return FAILED;
    return outcome;
}

EXPORT int run_stacked(Request **members, int count, int executor) {
    /* The batch uses the first member's argument, in which the engine may keep views of tensors. */
    members[0]->has_new_shapes = 1;
    Request batch = *members[0];
    size_t tensors = (size_t)(batch.inputs + batch.outputs);
    if (!(batch.tensors = malloc(tensors * sizeof(Tensor)))) return FAILED;
    for (int member = 1; member < count; member++) batch.rows += members[member]->rows;
    for (size_t n = 0; n < tensors; n++) {
        batch.tensors[n] = members[0]->tensors[n];
        batch.tensors[n].data = NULL;
        for (int member = 1; member < count; member++)
            batch.tensors[n].capacity += members[member]->tensors[n].capacity;
    }
    int outcome = run_as_one(&batch, members, count, executor);
    for (size_t n = 0; n < tensors; n++) free(batch.tensors[n].data);
    free(batch.tensors);
    return outcome;
}
