// out = rows @ weights.T + bias + residual.
#pragma once

#include "matmul_float.h"
#include "matmul_int8.h"

// `residual` may be null. It must not overlap `out`.
EXPORT void matmul(const Matrix *matrix, const float *rows, int64_t num_rows,
                   const float *residual, float *out) {
    if (!num_rows) return;
    (matrix->has_int8_inputs ? matmul_int8 : matmul_float)(matrix, rows, num_rows, residual, out);
}
