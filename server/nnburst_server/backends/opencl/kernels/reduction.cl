// One work-group for each line of `length` elements that lie `inner` apart.

float over_group(float own, bool is_max, local float *shared) {
    int lane = get_local_id(0);
    WAIT_FOR_GROUP;
    shared[lane] = own;
    for (int reach = GROUP_SIZE / 2; reach > 0; reach /= 2) {
        WAIT_FOR_GROUP;
        if (lane < reach) {
            float near = shared[lane], far = shared[lane + reach];
            shared[lane] = is_max ? fmax(near, far) : near + far;
        }
    }
    WAIT_FOR_GROUP;
    return shared[0];
}

int line_start(int length, int inner) {
    int line = get_group_id(0);
    return line / inner * length * inner + line % inner;
}

#define EACH_OF_LINE(i) for (int i = get_local_id(0); i < length; i += GROUP_SIZE)

float line_max(global const float *line, int length, int inner, local float *shared) {
    float largest = -INFINITY;
    EACH_OF_LINE(i) largest = fmax(largest, line[i * inner]);
    return over_group(largest, true, shared);
}

KERNEL reduce_max(IN(x), OUT(y), int length, int inner) {
    local float shared[GROUP_SIZE];
    float largest = line_max(x + x_at + line_start(length, inner), length, inner, shared);
    if (get_local_id(0) == 0) y[y_at + get_group_id(0)] = largest;
}

KERNEL reduce_mean(IN(x), OUT(y), int length, int inner) {
    local float shared[GROUP_SIZE];
    x += x_at + line_start(length, inner);
    float sum = 0;
    EACH_OF_LINE(i) sum += x[i * inner];
    sum = over_group(sum, false, shared);
    if (get_local_id(0) == 0) y[y_at + get_group_id(0)] = sum / max(length, 1);
}

KERNEL softmax(IN(x), OUT(y), int length, int inner) {
    local float shared[GROUP_SIZE];
    x += x_at + line_start(length, inner);
    y += y_at + line_start(length, inner);
    float largest = line_max(x, length, inner, shared), sum = 0;
    EACH_OF_LINE(i) sum += exp(x[i * inner] - largest);
    sum = over_group(sum, false, shared);
    EACH_OF_LINE(i) y[i * inner] = exp(x[i * inner] - largest) / sum;
}
