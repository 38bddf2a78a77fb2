/* Runs the loop on what a script writes to three mailboxes and the board.
 *
 * Every tensor is allocated at exactly its capacity, so the sanitizer sees any stray access. After
 * the script, a fourth client that has done nothing wrong must get the right answer. */

#include "loop.h"

#include <assert.h>
#include <stdlib.h>
#include <string.h>

Loop *create_loop(Board *, int, int, int);
void open_channel(Loop *, int, Mailbox *, int, int, int64_t, Batcher *, Record *);
void close_channel(Loop *, int);
Request *cancel_call(Loop *, int, int64_t);
int serve(Loop *, int, int), release_from_python(Loop *, int), run_stacked(Request **, int, int);
void lend(Loan *);

enum { WRITE_HEAD, WRITE_BODY, WRITE_BOARD, POST, POST_SHAPES, CANCEL, SERVE, ACTIONS };
typedef struct __attribute__((packed)) {
    uint8_t action, channel;
    uint16_t place;
    int64_t value;
} Step;

/* A slot's model. Each takes x of the shape (n, 2), and a second input. */
enum { FIXED_RANK, OPEN_RANK, SHAPE_FROM_DATA, STATEFUL, MODELS };
enum { CHANNELS = 4, INNOCENT = 3, ROOM = 64, BODY_WORDS = 128, RETIRED = -2 };
enum { BOARD_BYTES = sizeof(Board) + sizeof(Queue), HEAD_BYTES = 264 };

static const int64_t own_shapes[] = {2, 1, 2, 1, 3}, no_threads = 0;
static Loop *loop;
static Mailbox *mailboxes[CHANNELS];
static Record *records[CHANNELS];
static Batcher batcher;

/* Copies each input to its output, as far as that goes. */
static int engine(Request *request, int executor) {
    for (int64_t n = 0; n < request->outputs; n++) {
        Tensor *input = &request->tensors[n], *output = &request->tensors[request->inputs + n];
        if (output->rule_rank < 0) {
            output->rank = input->rank;
            memcpy(output->extents, input->extents, sizeof input->extents);
            if (!measure(output)) return FAILED;
        }
        for (int64_t at = 0; at < output->bytes; at++) output->data[at] = input->data[at % input->bytes];
    }
    return request->tensors->extents[0] == 7 ? FAILED : RAN;
}

static Request *new_request(int model, int channel) {
    Request *request = calloc(1, sizeof *request);
    Tensor *tensors = calloc(4, sizeof *tensors);
    Tensor x = {.rule_rank = 2, .rule = {-1, 2}}, second = {.rule_rank = 1, .rule = {-1}, .row_axis = NO_ROWS};
    tensors[0] = tensors[2] = x;
    tensors[1] = second;
    if (model == OPEN_RANK) tensors[1].rule_rank = -1;
    if (model == SHAPE_FROM_DATA) tensors[2].rule_rank = -1;
    if (model == STATEFUL) {
        tensors[1] = tensors[3] = (Tensor){.rank = 2, .extents = {1, 2}, .bytes = 8, .rule_rank = -1};
        lend(&(request->state = calloc(1, sizeof(State)))->loan);
        request->state_tensors = 1;
    }
    for (int n = 0; n < 4; n++) {
        tensors[n].item_size = 4;
        tensors[n].capacity = n == 2 ? ROOM - 8 * channel : ROOM;
        memset(tensors[n].data = malloc((size_t)tensors[n].capacity), n ? 0 : 1 + channel, (size_t)tensors[n].capacity);
    }
    request->engine = engine;
    request->batch_engine = run_stacked;
    request->kind = &own_shapes[model];
    request->uses_threads = &no_threads;
    request->tensors = tensors;
    request->inputs = 2;
    request->outputs = 1 + request->state_tensors;
    request->is_reshapable = 1;
    request->own_shapes = own_shapes;
    request->own_words = model == STATEFUL ? 3 : 5;
    request->reply = calloc(3 + MOST_RANK, sizeof(int64_t));
    request->last_reply = calloc(3 + MOST_RANK, sizeof(int64_t));
    return request;
}

static void free_request(Request *request) {
    for (int n = 0; n < 4; n++) free(request->tensors[n].data);
    void *parts[] = {request->tensors, request->state, request->reply, request->last_reply, request};
    for (int n = 0; n < 5; n++) free(parts[n]);
}

static void post(int channel, uint16_t slot, uint16_t mode, uint32_t length) {
    Mailbox *mailbox = mailboxes[channel];
    mailbox->slot = slot;
    mailbox->mode = mode;
    mailbox->request_length = length;
    mailbox->deadline = -1;
    publish(&mailbox->request_word, sequence_in(&mailbox->request_word) + 1);
    enqueue(channel % 2 ? &loop->board->shared : loop->board->executors, (uint32_t)channel);
}

/* Serves until nothing waits. Returns how many calls were left to Python, which refuses them. */
static int serve_all(void) {
    for (int refused = 0;; refused++) {
        loop->executors->must_retire = 1; /* Instead of sleeping. */
        int index = serve(loop, 0, -1);
        if (index == RETIRED) return refused;
        assert(index >= 0 && index < CHANNELS && refused < 100);
        publish(&mailboxes[index]->reply_word, sequence_in(&mailboxes[index]->request_word));
        assert(release_from_python(loop, index));
    }
}

static void take(Step step) {
    int channel = step.channel % INNOCENT;
    Mailbox *mailbox = mailboxes[channel];
    int64_t value = step.value;
    switch (step.action % ACTIONS) {
    case WRITE_HEAD: memcpy((char *)mailbox + step.place % HEAD_BYTES, &value, 8); break;
    case WRITE_BODY: mailbox->request_body[step.place % BODY_WORDS] = value; break;
    case WRITE_BOARD: memcpy((char *)loop->board + step.place % (BOARD_BYTES / 8) * 8, &value, 8); break;
    case POST: post(channel, step.place, MODE_RUN, 0); break;
    case POST_SHAPES: post(channel, step.place, MODE_RESHAPED, (uint32_t)value); break;
    case CANCEL: cancel_call(loop, channel, sequence_in(&mailbox->request_word)); break;
    default: serve_all();
    }
}

static void set_up(void) {
    if (!loop) {
        loop = create_loop(aligned_alloc(64, BOARD_BYTES), 1, -1, -1);
        for (int n = 0; n < CHANNELS; n++) {
            mailboxes[n] = calloc(1, sizeof(Mailbox));
            records[n] = calloc(1, sizeof(Record));
        }
    }
    memset(loop->board, 0, BOARD_BYTES);
    batcher = (Batcher){.at_once = 1, .most_rows = 8, .trusted_rows = 6};
    for (int n = 0; n < CHANNELS; n++) {
        memset(mailboxes[n], 0, offsetof(Mailbox, request_body) + BODY_WORDS * 8);
        open_channel(loop, n, mailboxes[n], -1, HANDS_OFF, 0, &batcher, records[n]);
        for (int model = 0; model < MODELS; model++) loop->channels[n].requests[model] = new_request(model, n);
    }
}

EXPORT void run_script(const char *script, size_t size) {
    set_up();
    Step step;
    for (size_t at = 0; at + sizeof step <= size; at += sizeof step) take(*(Step *)memcpy(&step, script + at, sizeof step));
    post(INNOCENT, FIXED_RANK, MODE_RUN, 0);
    serve_all();
    Tensor *tensors = loop->channels[INNOCENT].requests[FIXED_RANK]->tensors;
    assert(!has_call(&loop->channels[INNOCENT]) && mailboxes[INNOCENT]->kind == REPLY_SHAPES);
    assert(tensors[2].bytes == 8 && !memcmp(tensors[0].data, tensors[2].data, 8));
    assert(!batcher.running && !batcher.running_calls);
    for (int n = 0; n < CHANNELS; n++) {
        assert(loop->channels[n].claim == FREE);
        for (int model = 0; model < MODELS; model++) free_request(loop->channels[n].requests[model]);
        close_channel(loop, n);
    }
}
