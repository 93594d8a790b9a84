//; want: A stencil in place, where each point needs the one before and the row above: skew the rows.
//; memory: 1048576
//; setup: %fill(mem, 131072)
//; call: %relax(mem, 2, 9, 1)
//; call: %relax(mem, 9, 3, 1)
//; call: %relax(mem, 7, 8, 2)
//; call: %relax(mem, 21, 37, 2)
//; bench: %relax(mem, 200, 300, 4)

void fill(double *p, long n) {
  for (long i = 0; i < n; i++) p[i] = (double)(i * 37 % 101 + 1) / 128;
}

void relax(double *u, int rows, int cols, int sweeps) {
  for (int t = 0; t < sweeps; t++)
    for (int i = 1; i < rows - 1; i++)
      for (int j = 1; j < cols - 1; j++) {
        double *p = u + i * cols + j;
        *p = (p[-1] + p[1] + p[-cols - 1] + p[-cols + 1] + p[cols]) / 5;
      }
}
