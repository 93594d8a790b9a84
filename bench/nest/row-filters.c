//; want: A second-order recursive filter along each row: run several rows at once.
//; memory: 2097152
//; setup: %fill(mem, 262144)
//; call: %filter(mem, mem+1048576, 0, 5)
//; call: %filter(mem, mem+1048576, 3, 1)
//; call: %filter(mem, mem+1048576, 13, 37)
//; call: %filter(mem+8, mem, 13, 37)
//; bench: %filter(mem, mem+1048832, 64, 500)

void fill(double *p, long n) {
  for (long i = 0; i < n; i++) p[i] = (double)(i * 37 % 101 + 1) / 128;
}

void filter(double *out, double *in, int rows, int cols) {
  for (int i = 0; i < rows; i++) {
    double y1 = 0, y2 = 0;
    for (int j = 0; j < cols; j++) {
      double y = 0.25 * in[i * cols + j] + 0.9 * y1 - 0.2 * y2;
      out[i * cols + j] = y;
      y2 = y1;
      y1 = y;
    }
  }
}
