// Put in front of every other file. A tensor argument is a buffer and an offset in elements.
#define IN(name) global const float *name, int name##_at
#define OUT(name) global float *name, int name##_at
#define INTS(name) global const int *name, int name##_at
#define KERNEL kernel __attribute__((reqd_work_group_size(GROUP_SIZE, 1, 1))) void

// A group of one needs no barrier, and on some processors PoCL's compiler aborts at one.
#if GROUP_SIZE > 1
#define WAIT_FOR_GROUP barrier(CLK_LOCAL_MEM_FENCE)
#else
#define WAIT_FOR_GROUP
#endif

#define ACTIVATION int function, float fa, float fb
#define WINDOW                                                       \
    int height, int out_height, int stride_y, int dilation_y, int pad_y, \
    int width, int out_width, int stride_x, int dilation_x, int pad_x
// Channels and filters are those of one group.
#define CONVOLUTION WINDOW, int channels, int filters, int groups

// Unlike clamp(), this passes NaN on.
float bound(float x, float low, float high) {
    x = x < low ? low : x;
    return x > high ? high : x;
}

// Kept out of line, so that the usual cases in activate() stay small in unrolled loops.
__attribute__((noinline)) float activate_rare(float x, ACTIVATION) {
    switch (function) {
    case LOGISTIC: return 1 / (1 + exp(-x));
    case TANH: return fa * tanh(fb * x);
    case LEAKY_RELU: return x < 0 ? fa * x : x;
    case SOFT_RELU: return (x > 0 ? x : 0) + log1p(exp(-fabs(x)));
    case ELU: return x < 0 ? fa * expm1(x) : x;
    case ABS: return fabs(x);
    case SQUARE: return x * x;
    case SQRT: return sqrt(x);
    case LINEAR: return fa * x + fb;
    case HARD_SWISH: return x * bound(x + 3, 0, 6) / 6;
    case SWISH: return x / (1 + exp(-fa * x));
    case GELU: return x * (1 + erf(x * M_SQRT1_2_F)) / 2;
    default: return bound(fa * x + fb, 0, 1);  // HARD_SIGMOID
    }
}

float activate(float x, ACTIVATION) {
    if (function <= IDENTITY) return x;
    if (function == RELU) return x < 0 ? 0 : x;
    if (function == BOUNDED_RELU) return bound(x, 0, fa);
    if (function == LU_BOUNDED_RELU) return bound(x, fb, fa);
    return activate_rare(x, function, fa, fb);
}

#ifdef KERNEL_H
#define TAPS (KERNEL_H * KERNEL_W)

// The input position that a tap reads for an output position. Outside [0, extent), there is none.
int tap_source(int out, int tap, int stride, int dilation, int pad) {
#if TRANSPOSED
    int spread = out + pad - tap * dilation;
    return spread % stride ? -1 : spread / stride;
#else
    return out * stride + tap * dilation - pad;
#endif
}

int weight_index(int group, int filter, int channel, int tap, int channels, int filters) {
#if TRANSPOSED
    return ((group * channels + channel) * filters + filter) * TAPS + tap;
#else
    return ((group * filters + filter) * channels + channel) * TAPS + tap;
#endif
}
#endif
