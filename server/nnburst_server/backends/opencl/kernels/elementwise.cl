KERNEL apply_activation(IN(x), OUT(y), int count, ACTIVATION) {
    int i = get_global_id(0);
    if (i < count) y[y_at + i] = activate(x[x_at + i], function, fa, fb);
}

// Each row of `axes`, innermost first, is an extent and the strides of a, b and y.
KERNEL combine(IN(a), IN(b), OUT(y), INTS(axes), int rank, int count, int code, ACTIVATION) {
    int rest = get_global_id(0);
    if (rest >= count) return;
    for (int axis = 0; axis < rank; axis++) {
        int4 row = vload4(axis, axes + axes_at);
        int index = rest;
        if (axis < rank - 1) {
            rest /= row.x;
            index -= rest * row.x;
        }
        a_at += index * row.y;
        b_at += index * row.z;
        y_at += index * row.w;
    }
    float left = a[a_at], right = b[b_at], result = left;
    switch (code) {
    case 1: result = left + right; break;
    case 2: result = left - right; break;
    case 3: result = left * right; break;
    case 4: result = left / right; break;
    case 5: result = left > right || isnan(left) ? left : right; break;
    case 6: result = left < right || isnan(left) ? left : right; break;
    case 7: result = left < 0 ? left * right : left; break;
    }
    y[y_at] = activate(result, function, fa, fb);
}

// Resizes one axis. A share of 0 reads a single element, which is all that "nearest" needs.
KERNEL blend(IN(x), OUT(y), INTS(below), IN(shares), int count, int extent, int out_extent, int inner) {
    int i = get_global_id(0);
    if (i >= count) return;
    int position = i / inner % out_extent, outer = i / inner / out_extent;
    int lower = below[below_at + position];
    int first = x_at + (outer * extent + lower) * inner + i % inner;
    float share = shares[shares_at + position], result = x[first];
    if (share != 0 && lower + 1 < extent) result = result * (1 - share) + x[first + inner] * share;
    y[y_at + i] = result;
}
