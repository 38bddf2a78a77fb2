// One work-item for each output element.

#ifdef KERNEL_H
// For depthwise convolution, and any other with few filters in a group.
KERNEL convolve(IN(x), IN(w), OUT(y), int count, IN(bias), ACTIVATION, CONVOLUTION) {
    int i = get_global_id(0);
    if (i >= count) return;
    int out_x = i % out_width, out_y = i / out_width % out_height;
    int plane = i / out_width / out_height;
    int filter = plane % filters, image_group = plane / filters, group = image_group % groups;
    float sum = 0;
    for (int channel = 0; channel < channels; channel++) {
        global const float *image = x + x_at + (image_group * channels + channel) * height * width;
        global const float *taps = w + w_at + weight_index(group, filter, channel, 0, channels, filters);
        for (int tap_y = 0; tap_y < KERNEL_H; tap_y++) {
            uint in_y = tap_source(out_y, tap_y, stride_y, dilation_y, pad_y);
            for (int tap_x = 0; tap_x < KERNEL_W; tap_x++) {
                uint in_x = tap_source(out_x, tap_x, stride_x, dilation_x, pad_x);
                if (in_y < height && in_x < width)
                    sum += image[in_y * width + in_x] * taps[tap_y * KERNEL_W + tap_x];
            }
        }
    }
    y[y_at + i] = activate(sum + bias[bias_at + group * filters + filter], function, fa, fb);
}
#else
KERNEL pool(IN(x), OUT(y), int count, int kernel_h, int kernel_w, int after_y, int after_x,
            int counts_padding, WINDOW) {
    int i = get_global_id(0);
    if (i >= count) return;
    int top = i / out_width % out_height * stride_y - pad_y, left = i % out_width * stride_x - pad_x;
    x += x_at + i / out_width / out_height * height * width;
    float result = IS_MAX ? -FLT_MAX : 0;
    int inside = 0, padded = 0;
    for (int tap_y = 0; tap_y < kernel_h; tap_y++) {
        for (int tap_x = 0; tap_x < kernel_w; tap_x++) {
            int in_y = top + tap_y * dilation_y, in_x = left + tap_x * dilation_x;
            padded += in_y < height + after_y && in_x < width + after_x;
            if ((uint)in_y < height && (uint)in_x < width) {
                float value = x[in_y * width + in_x];
                result = IS_MAX ? fmax(result, value) : result + value;
                inside++;
            }
        }
    }
    y[y_at + i] = IS_MAX ? result : result / max(counts_padding ? padded : inside, 1);
}
#endif
