//; want: Each row's sum needs all the rows before it. Jam the rows over the part that they share.
//; memory: 1048576
//; setup: %fill(mem, 131072)
//; call: %solve(mem, mem+8192, 0)
//; call: %solve(mem, mem+8192, 3)
//; call: %solve(mem, mem+8192, 8)
//; call: %solve(mem, mem+8192, 43)
//; call: %solve(mem+8200, mem+8192, 43)
//; bench: %solve(mem, mem+8192, 300)

void fill(double *p, long n) {
  for (long i = 0; i < n; i++) p[i] = (double)(i * 37 % 101 + 1) / 128;
}

void solve(double *x, double *lower, int n) {
  for (int i = 0; i < n; i++) {
    double rest = x[i];
    for (int k = 0; k < i; k++) rest -= lower[i * n + k] * x[k];
    x[i] = rest / (lower[i * n + i] + n);
  }
}
