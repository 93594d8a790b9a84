//; want: The second operand is transposed. Pack it, so that its columns become lanes.
//; memory: 6291456
//; setup: %fill(mem, 1572864)
//; call: %matmul(mem, mem+2097216, mem+4194432, 0, 3, 3)
//; call: %matmul(mem, mem+2097216, mem+4194432, 5, 0, 3)
//; call: %matmul(mem, mem+2097216, mem+4194432, 3, 5, 0)
//; call: %matmul(mem, mem+2097216, mem+4194432, 13, 17, 19)
//; call: %matmul(mem, mem+8, mem+4194304, 9, 9, 9)
//; bench: %matmul(mem, mem+2097216, mem+4194432, 330, 350, 370)

void fill(float *p, long n) {
  for (long i = 0; i < n; i++) p[i] = (float)(i * 37 % 101 + 1) / 128;
}

void matmul(float *c, float *a, float *b, long rows, long cols, long depth) {
  for (long i = 0; i < rows; i++)
    for (long j = 0; j < cols; j++) {
      float sum = 0;
      for (long k = 0; k < depth; k++) sum += a[i * depth + k] * b[j * depth + k];
      c[i * cols + j] = sum;
    }
}
