// A tiled matrix product. With KERNEL_H it is a convolution: a holds the filters, and b is gathered
// from the image as it is read, one column for each output pixel.
//
// A work-group makes a 64 x 64 tile in 256 parts of 4 x 4. It walks the depth 16 at a time, and
// fetches the next 16 while it multiplies these. With several splits, each takes a share of the
// depth and writes a partial result, and add_splits finishes them.

#define TILE 64
#define STEP 16
// In a group of fewer than 256, each thread takes several parts.
#define PARTS (256 / GROUP_SIZE)
#define EACH_PART for (int part = 0, item = get_local_id(0); part < PARTS; part++, item += GROUP_SIZE)

// Element i has the bias at (i / every % wrap) * stride + (i % near_wrap) * near_stride.
#define ENDING                                                                              \
    IN(bias), float alpha, float beta, int every, int stride, int wrap, int near_wrap, \
    int near_stride, ACTIVATION
#define FINISH(sum, bias_index) \
    activate(alpha * (sum) + beta * bias[bias_at + (bias_index)], function, fa, fb)

#if defined(KERNEL_H) || defined(MATRIX)

#ifdef MATRIX
#define PARTICULARS INTS(starts)
#else
#define PARTICULARS CONVOLUTION
#define A_TRANSPOSED 0
#define B_TRANSPOSED 0
#endif

// Which of a step's elements an item fetches, so that neighbours read neighbouring addresses.
#define LINE(along_depth, i) (along_depth ? item / STEP + (i) * STEP : item % TILE)
#define LEVEL(along_depth, i) (along_depth ? item % STEP : item / TILE + (i) * 4)

KERNEL multiply(IN(a), IN(b), OUT(y), int rows, int columns, int depth, int splits, int share,
                int count, ENDING, PARTICULARS) {
    // The padding keeps a store along the depth off a single bank, and rows aligned.
    local float4 a_tile[STEP][TILE / 4 + 1], b_tile[STEP][TILE / 4 + 1];
    int rest = get_group_id(0);
    int across = (columns + TILE - 1) / TILE, down = (rows + TILE - 1) / TILE;
    int first_column = rest % across * TILE, first_row = rest / across % down * TILE;
    int split = rest / across / down % splits, batch = rest / across / down / splits;
    int start = split * share, stop = min(depth, start + share);

#ifdef MATRIX
    a += a_at + starts[starts_at + 2 * batch];
    b += b_at + starts[starts_at + 2 * batch + 1];
#else
    int pixels = out_height * out_width, out_y[PARTS], out_x[PARTS], image_at[PARTS];
    EACH_PART {
        int own = first_column + item % TILE;
        out_y[part] = own % pixels / out_width;
        out_x[part] = own % out_width;
        image_at[part] = (min(own, columns - 1) / pixels * groups + batch) * channels * height * width;
    }
    a += a_at;
    b += b_at;
#endif

    float4 sums[PARTS][4];
    float a_next[PARTS][4], b_next[PARTS][4];
    EACH_PART sums[part][0] = sums[part][1] = sums[part][2] = sums[part][3] = 0;
    // The first turn only fetches, and the last only multiplies.
    for (int from = start; from < stop + STEP; from += STEP) {
        EACH_PART
#pragma unroll
        for (int i = 0; i < 4; i++) {
            int row = first_row + LINE(!A_TRANSPOSED, i), a_level = from + LEVEL(!A_TRANSPOSED, i);
            int column = first_column + LINE(B_TRANSPOSED, i), level = from + LEVEL(B_TRANSPOSED, i);
            bool has_a = row < rows && a_level < stop, has_b = column < columns && level < stop;
#ifdef MATRIX
            int a_index = A_TRANSPOSED ? a_level * rows + row : row * depth + a_level;
            int b_index = B_TRANSPOSED ? column * depth + level : level * columns + column;
#else
            int a_index = TRANSPOSED
                ? weight_index(batch, row, a_level / TAPS, a_level % TAPS, channels, filters)
                : (batch * rows + row) * depth + a_level;
            uint channel = (uint)level / TAPS, tap = (uint)level % TAPS;
            uint in_y = tap_source(out_y[part], tap / KERNEL_W, stride_y, dilation_y, pad_y);
            uint in_x = tap_source(out_x[part], tap % KERNEL_W, stride_x, dilation_x, pad_x);
            int b_index = image_at[part] + (channel * height + in_y) * width + in_x;
            has_b = has_b && in_y < height && in_x < width;
#endif
            a_next[part][i] = has_a ? a[a_index] : 0;
            b_next[part][i] = has_b ? b[b_index] : 0;
        }
        if (from > start) {
            EACH_PART
#pragma unroll
            for (int level = 0; level < STEP; level++) {
                float4 of_a = a_tile[level][item / 16], of_b = b_tile[level][item % 16];
                sums[part][0] += of_a.x * of_b;
                sums[part][1] += of_a.y * of_b;
                sums[part][2] += of_a.z * of_b;
                sums[part][3] += of_a.w * of_b;
            }
        }
        WAIT_FOR_GROUP;
        EACH_PART
#pragma unroll
        for (int i = 0; i < 4; i++) {
            ((local float *)a_tile[LEVEL(!A_TRANSPOSED, i)])[LINE(!A_TRANSPOSED, i)] = a_next[part][i];
            ((local float *)b_tile[LEVEL(B_TRANSPOSED, i)])[LINE(B_TRANSPOSED, i)] = b_next[part][i];
        }
        WAIT_FOR_GROUP;
    }

    y += y_at + split * count;
    EACH_PART
#pragma unroll
    for (int j = 0; j < 4; j++) {
        int column = first_column + item % 16 * 4 + j;
#ifdef MATRIX
        int column_at = batch * rows * columns + column, row_step = columns, first_bias = 0;
#else
        int column_at = (column / pixels * groups + batch) * rows * pixels + column % pixels;
        int row_step = pixels, first_bias = batch * rows;
#endif
#pragma unroll
        for (int i = 0; i < 4; i++) {
            int row = first_row + item / 16 * 4 + i;
            float4 line = sums[part][i];
            float sum = j == 0 ? line.x : j == 1 ? line.y : j == 2 ? line.z : line.w;
            if (row < rows && column < columns) {
                int bias_index = (first_bias + row) * stride + column * near_stride;
                y[column_at + row * row_step] = splits > 1 ? sum : FINISH(sum, bias_index);
            }
        }
    }
}

#else
KERNEL add_splits(IN(parts), OUT(y), int splits, int count, ENDING) {
    int i = get_global_id(0);
    if (i >= count) return;
    float sum = 0;
    for (int split = 0; split < splits; split++) sum += parts[parts_at + split * count + i];
    y[y_at + i] = FINISH(sum, i / every % wrap * stride + i % near_wrap * near_stride);
}
#endif
